/* Prints the microseconds of a step on one row: the best of many rounds, as for each binding. */
#include <stdio.h>
#include <time.h>

#include "mlp.h"

static double get_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(void) {
  onnxc_instance* trainer;
  if (onnxc_create(&mlp_model, NULL, &trainer) != ONNXC_OK) return 1;
  float x[4] = {5, 0, 0, 1};
  int64_t label = 2;
  onnxc_buffer row[] = {{x, sizeof x}, {&label, sizeof label}};
  onnxc_score score;
  double min_time = 1e9;
  for (int round = 0; round < 300; ++round) {
    double start = get_microseconds();
    for (int step = 0; step < 1000; ++step)
      if (onnxc_step(trainer, row, 2, &score) != ONNXC_OK) return 1;
    double elapsed = get_microseconds() - start;
    if (elapsed < min_time) min_time = elapsed;
  }
  printf("%f\n", min_time / 1000);
  onnxc_destroy(trainer);
  return 0;
}
