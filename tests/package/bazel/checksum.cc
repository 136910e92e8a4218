#include <libdeflate.h>

#include <cstdio>

int main() {
  std::printf("%08x\n", libdeflate_crc32(0, "123456789", 9));
  return 0;
}
