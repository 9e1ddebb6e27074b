/* Prints the class that a model gives each row of float32 on standard input. It needs no Python.
 *
 *   gradkiln export mnist --weights weights.safetensors --target cpu --format so -o build/libmodel.so
 *   cc examples/classify.c -Ibuild -Lbuild -lmodel -Wl,-rpath,'$ORIGIN' -o build/classify
 *   build/classify < images.f32
 *
 * With --target cuda, the same program runs on the GPU.
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MOST_ROWS = 100, THREADS = 2 };

_Static_assert(MODEL_SIZES == 1 && MODEL_INPUTS == 1 && MODEL_OUTPUTS == 1, "one batch in, one batch out");

static void check(model_status status) {
  if (status != MODEL_OK) {
    fprintf(stderr, "classify: %s\n", model_message(status));
    exit(1);
  }
}

int main(void) {
  model_model *model;
  check(model_open(&model, THREADS));

  int64_t rows = 1;
  int64_t features = model_input_elements(0, &rows), classes = model_output_elements(0, &rows);
  if (features < 0) check(MODEL_SIZES_NOT_BUILT);
  size_t row_bytes = features * sizeof(float), got;
  float *x = malloc(MOST_ROWS * row_bytes), *scores = malloc(MOST_ROWS * classes * sizeof(float));
  if (!x || !scores) check(MODEL_NO_MEMORY);

  while ((got = fread(x, 1, MOST_ROWS * row_bytes, stdin)) > 0) {
    if (got % row_bytes) {
      fprintf(stderr, "classify: the input ends inside a row of %lld floats\n", (long long)features);
      return 1;
    }
    rows = got / row_bytes;
    check(model_run(model, &rows, (const void *[]){x}, (void *[]){scores}));
    for (const float *row = scores; row < scores + rows * classes; row += classes) {
      int best = 0;
      for (int n = 1; n < classes; n++)
        if (row[n] > row[best]) best = n;
      printf("%d\n", best);
    }
  }

  free(x);
  free(scores);
  model_close(model);
  return 0;
}
