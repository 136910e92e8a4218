// A C99 program on the installed library: fills memory from the pool, and reads it back.

#include <stdio.h>
#include <stdlib.h>
#include <tidegate/tidegate.h>

static void check(tg_status status) {
  if (status == TG_OK) return;
  fprintf(stderr, "%s\n", tg_last_error());
  exit(1);
}

int main(void) {
  unsigned char bytes[4096] = {0};
  tg_runtime* runtime;
  tg_stream stream;
  void* memory;
  int filled = 0;

  check(tg_runtime_open(NULL, &runtime));
  check(tg_stream_create(runtime, -1, "work", &stream));
  check(tg_pool_allocate(runtime, sizeof bytes, stream, &memory));
  check(tg_fill(runtime, stream, memory, 42, sizeof bytes));
  check(tg_copy(runtime, stream, bytes, memory, sizeof bytes));
  check(tg_pool_free(runtime, memory, stream));
  // An error passes through the bundled Abseil.
  if (tg_pool_free(runtime, memory, stream) == TG_OK || tg_last_error()[0] == '\0') return 1;
  check(tg_synchronize(runtime, stream, -1));
  check(tg_runtime_close(runtime));

  for (size_t i = 0; i < sizeof bytes; ++i) filled += bytes[i] == 42;
  printf("tidegate %s filled %d bytes\n", tg_version(), filled);
  return 0;
}
