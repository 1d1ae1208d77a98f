/* Uses two models in one C program. Exits with the line of the first check that fails. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "classifier.h"
#include "regressor.h"

#define CHECK(condition) \
  if (!(condition)) return __LINE__

int main(void) {
  onnxc_instance *classifier, *regressor;
  size_t bytes = onnxc_memory_bytes(&regressor_model);
  onnxc_options options = {.memory = aligned_alloc(64, (bytes + 63) / 64 * 64), .memory_bytes = 1};
  CHECK(onnxc_create(&regressor_model, &options, &regressor) == ONNXC_BAD_ARGUMENT);
  options.memory_bytes = bytes;
  CHECK(onnxc_create(&regressor_model, &options, &regressor) == ONNXC_OK);
  CHECK(onnxc_create(&classifier_model, NULL, &classifier) == ONNXC_OK);
  CHECK(onnxc_blend(classifier, regressor, 1) == ONNXC_BAD_ARGUMENT);

  float x[4] = {1, 2, 0, -1}, goal[3] = {0.5F, -1, 2}, y[3], again[3], rate = 0.01F;
  int64_t label = 2;
  onnxc_buffer real[] = {{x, sizeof x}, {goal, sizeof goal}};
  onnxc_buffer labelled[] = {{x, sizeof x}, {&label, sizeof label}};
  onnxc_score score;
  CHECK(onnxc_write(regressor, ONNXC_HYPERPARAMETER, "lr", &rate, sizeof rate) == ONNXC_OK);
  CHECK(onnxc_write(classifier, ONNXC_HYPERPARAMETER, "lr", &rate, sizeof rate) == ONNXC_OK);
  for (int step = 0; step < 2000; ++step) CHECK(onnxc_step(regressor, real, 2, NULL) == ONNXC_OK);
  for (int step = 0; step < 30; ++step)
    CHECK(onnxc_step(classifier, labelled, 2, NULL) == ONNXC_OK);
  CHECK(onnxc_evaluate(classifier, labelled, 2, &score) == ONNXC_OK && score.accuracy == 1);
  CHECK(onnxc_predict(regressor, (onnxc_buffer[]){{x, sizeof x}, {y, sizeof y}}, 2) == ONNXC_OK);
  CHECK(fabsf(y[2] - goal[2]) < 0.05F);

  label = 3;
  CHECK(onnxc_step(classifier, labelled, 2, NULL) == ONNXC_BAD_VALUE);
  CHECK(strstr(onnxc_last_error(), "has 3 classes"));
  CHECK(onnxc_step(classifier, real, 2, NULL) == ONNXC_BAD_ARGUMENT);
  CHECK(onnxc_step(NULL, real, 2, NULL) == ONNXC_BAD_ARGUMENT);

  onnxc_buffer saved;
  CHECK(onnxc_save_memory(regressor, ONNXC_CHECKPOINT, &saved) == ONNXC_OK);
  CHECK(onnxc_load_memory(classifier, ONNXC_CHECKPOINT, saved.data, saved.bytes) == ONNXC_BAD_FILE);
  goal[2] = 9;
  CHECK(onnxc_step(regressor, real, 2, NULL) == ONNXC_OK);
  CHECK(onnxc_load_memory(regressor, ONNXC_CHECKPOINT, saved.data, saved.bytes) == ONNXC_OK);
  CHECK(onnxc_predict(regressor, (onnxc_buffer[]){{x, sizeof x}, {again, sizeof again}}, 2) ==
        ONNXC_OK);
  CHECK(memcmp(y, again, sizeof y) == 0);

  onnxc_destroy(classifier);
  onnxc_destroy(regressor);
  free(options.memory);
  return 0;
}
