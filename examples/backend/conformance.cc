// Gives the toy device to the conformance suite.

#include "tidegate/tests/embed/conformance/table.h"
#include "toy_device.h"

tg_backend tg_backend_under_test() { return NewToyDevice(); }
