// A toy device as a tg_backend. Its memory is RAM, and its work runs on threads.

#ifndef TIDEGATE_EXAMPLES_BACKEND_TOY_DEVICE_H_
#define TIDEGATE_EXAMPLES_BACKEND_TOY_DEVICE_H_

#include "tidegate/tidegate.h"

// Every call gives the table of a new device, which the table's `close` destroys.
tg_backend NewToyDevice();

#endif  // TIDEGATE_EXAMPLES_BACKEND_TOY_DEVICE_H_
