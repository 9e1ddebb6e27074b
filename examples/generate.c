/* Continues token ids with an exported Generator, and prints each new id as it is chosen.
 *
 *   cc examples/generate.c -Ibuild -Lbuild -lmodel -Wl,-rpath,'$ORIGIN' -o build/generate
 *   build/generate 20 504 3575 282
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int print_token(void *user, int64_t row, int32_t token) {
  (void)user, (void)row;
  return printf("%d ", (int)token) < 0 || fflush(stdout);
}

int main(int argc, char **argv) {
  static int32_t prompt[MODEL_CAPACITY], tokens[MODEL_CAPACITY];
  int64_t length = argc - 2, count;
  if (length < 1 || length > MODEL_CAPACITY) return fprintf(stderr, "usage: %s NEW_TOKENS ID...\n", argv[0]), 2;
  for (int n = 0; n < length; n++) prompt[n] = atoi(argv[n + 2]);

  model_model *model;
  model_options options = model_default_options();
  options.on_token = print_token;
  model_status status = model_open(&model, 4);
  const int32_t *prompts[] = {prompt};
  if (!status) status = model_generate(model, 1, prompts, &length, atoi(argv[1]), &options, tokens, &count);
  model_close(model);
  if (status) return fprintf(stderr, "%s\n", model_message(status)), 1;
  return puts("") < 0;
}
