/* Writes a text with a Generator's stages, as deploy/generate/text.py does. A part of model.c. */

typedef PUBLIC(options) Options;
enum { ROWS = CONSTANT(BATCH), CAPACITY = CONSTANT(CAPACITY), VOCABULARY = CONSTANT(VOCABULARY) };
enum { FIRST_STAGE = FOLDING + 1, NO_TOKEN = -1, MOST_CHOOSERS = 4 };

/* All rows stand at one position, so a longer prompt is still being read while others go on. */
typedef struct {
  Options options;
  const int32_t *const *prompts;
  const int64_t *lengths;
  int64_t rows, count, shortest, last, position, *counts;
  int32_t *tokens, *words;
  int choosers[MOST_CHOOSERS], chooser_count, unfinished;
  char ended[ROWS];
} Text;

Options PUBLIC(default_options)(void) {
  return (Options){.temperature = TEMPERATURE, .top_p = TOP_P, .repetition_penalty = PENALTY, .top_k = TOP_K,
                   .stop = stops, .stop_count = STOPS};
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The shortest that holds them, since the stages of a kind are in order. */
static int stage_for(Kind kind, int64_t held) {
  int n = 0;
  while (stages[n].kind != kind || stages[n].length < held) n++;
  return n;
}

static Status run_stage(Model *model, int stage) {
  TRY(bind_plan(model, FIRST_STAGE + stage));
  return enqueue(model->device, model->bound[FIRST_STAGE + stage].recording);
}

static Status put(Model *model, int block, const void *words, int64_t count) {
  return store(model->device, model->lasting[block], words, 4 * count);
}

static Status put_float(Model *model, int block, float value) { return put(model, block, &value, 1); }

/* Spare rows and places are computed too, so they repeat tokens that the model has to read anyway. */
static Status put_prompts(Model *model, Text *text) {
  int64_t places = least(text->last + CHUNK, CAPACITY);
  for (int64_t place = 0; place < places; place++)
    for (int row = 0; row < ROWS; row++)
      text->words[place * ROWS + row] = text->prompts[row % text->rows][place % text->lengths[row % text->rows]];
  TRY(put(model, TEXT_BLOCK_TOKENS, text->words, places * ROWS));
  for (int row = 0; row < ROWS; row++) text->words[row] = (int32_t)text->lengths[row % text->rows];
  return put(model, TEXT_BLOCK_LENGTHS, text->words, ROWS);
}

static void choose_by(Text *text, Kind kind) { text->choosers[text->chooser_count++] = stage_for(kind, 0); }

static Status put_penalties(Model *model, Text *text) {
  memset(text->words, 0, sizeof(int32_t) * ROWS * VOCABULARY);
  for (int64_t row = 0; row < text->rows; row++)
    for (int64_t n = 0; n < text->lengths[row]; n++) text->words[row * VOCABULARY + text->prompts[row][n]] = 1;
  TRY(put(model, TEXT_BLOCK_SEEN, text->words, (int64_t)ROWS * VOCABULARY));
  memset(text->words, 0, sizeof(int32_t) * VOCABULARY);
  for (const Ban *ban = bans; ban < bans + BANS; ban++) text->words[ban->token] = ban->count;
  TRY(put(model, TEXT_BLOCK_BANS, text->words, VOCABULARY));
  choose_by(text, STAGE_PENALIZE);
  return put_float(model, TEXT_BLOCK_PENALTY, text->options.repetition_penalty);
}

static Status put_choice(Model *model, Text *text) {
  const Options *options = &text->options;
  if (options->repetition_penalty != 1 || BANS) TRY(put_penalties(model, text));
  if (!options->temperature) return choose_by(text, STAGE_LIKELIEST), CONSTANT(OK);
  if (options->top_k && options->top_k < VOCABULARY) choose_by(text, STAGE_TOP_K);
  if (options->top_p < 1) choose_by(text, STAGE_TOP_P);
  choose_by(text, STAGE_DRAW);
  TRY(put(model, TEXT_BLOCK_SEED, &options->seed, 1));
  TRY(put_float(model, TEXT_BLOCK_TEMPERATURE, options->temperature < 1e-30f ? 1e-30f : options->temperature));
  TRY(put_float(model, TEXT_BLOCK_TOP_K, (float)options->top_k));
  return put_float(model, TEXT_BLOCK_TOP_P, options->top_p < 1e-30f ? 1e-30f : options->top_p);
}

static Status encode(Model *model, const Options *options) {
  int32_t words[SIZES + 1] = {0};
  TRY(fold(model));
  TRY(put(model, FAULT, words, 1));
  if (!INPUTS) return CONSTANT(OK);
  for (int64_t n = 0; n < plans[0].run_time_count; n++) words[n] = (int32_t)options->sizes[plans[0].run_time[n]];
  if (plans[0].run_time_count) TRY(put(model, TEXT_BLOCK_SIZES, words, plans[0].run_time_count));
  return run_piece(model, 0, 0, options->sizes, options->inputs, NULL);
}

/* Fills the caches for all that the prompts have but their last token, or nearly all. */
static Status read_prompts(Model *model, Text *text) {
  int64_t count = text->shortest - 1, chunks = (count + CHUNK - 1 - SHORT_REST) / CHUNK;
  text->position = least(count, chunks * CHUNK);
  TRY(put(model, TEXT_BLOCK_POSITION, &(int32_t){0}, 1));
  while (chunks--) TRY(run_stage(model, stage_for(STAGE_PROMPT, text->position)));
  return put(model, TEXT_BLOCK_POSITION, &(int32_t){(int32_t)text->position}, 1);
}

static int is_stop(const Options *options, int32_t token) {
  for (int64_t n = 0; n < options->stop_count; n++)
    if (options->stop[n] == token) return 1;
  return 0;
}

/* Takes the tokens of the positions after `before`, up to the present one. */
static Status look(Model *model, Text *text, int64_t before) {
  const Options *options = &text->options;
  int32_t fault = 0;
  if (MAY_FAULT) TRY(fetch(model->device, &fault, model->lasting[FAULT], 4));
  if (fault) return CONSTANT(OUT_OF_RANGE);
  char *fresh = model->lasting[TEXT_BLOCK_TOKENS] + 4 * ROWS * (before + 1);
  TRY(fetch(model->device, text->words, fresh, 4 * ROWS * (text->position - before)));
  for (int64_t place = before + 1; place <= text->position; place++)
    for (int64_t row = 0; row < text->rows; row++) {
      int32_t token = text->words[(place - before - 1) * ROWS + row];
      if (text->ended[row] || place < text->lengths[row]) continue;
      if (token == NO_TOKEN) return CONSTANT(NOT_FINITE);
      int stopped = is_stop(options, token);
      if (!stopped) text->tokens[row * text->count + text->counts[row]++] = token;
      if (stopped || text->counts[row] == text->count) text->ended[row] = 1, text->unfinished--;
      if (!stopped && options->on_token && options->on_token(options->user, row, token))
        return text->unfinished = 0, CONSTANT(OK);
    }
  return CONSTANT(OK);
}

static Status write_text(Model *model, Text *text) {
  int64_t stride = ON_HOST || text->options.on_token ? 1 : STEPS_BETWEEN_LOOKS;
  TRY(encode(model, &text->options));
  TRY(put_prompts(model, text));
  TRY(put_choice(model, text));
  TRY(read_prompts(model, text));
  while (text->unfinished) {
    int64_t before = text->position;
    for (; text->position < least(before + stride, text->last); text->position++) {
      TRY(run_stage(model, stage_for(STAGE_TOKEN, text->position + 1)));
      for (int n = 0; n < text->chooser_count; n++) TRY(run_stage(model, text->choosers[n]));
    }
    TRY(look(model, text, before));
  }
  return CONSTANT(OK);
}

static Status check_tokens(const int32_t *ids, int64_t count) {
  if (count < 0 || (count && !ids)) return CONSTANT(BAD_ARGUMENT);
  while (count--)
    if (ids[count] < 0 || ids[count] >= VOCABULARY) return CONSTANT(OUT_OF_RANGE);
  return CONSTANT(OK);
}

/* Every comparison with NaN is false. */
static Status check_options(const Options *options) {
  int last, fits = options->temperature >= 0 && options->temperature <= 1e30f && options->top_k >= 0 &&
                   options->top_p > 0 && options->top_p <= 1 && options->repetition_penalty >= 1e-30f &&
                   options->repetition_penalty <= 1e30f;
  if (!fits) return CONSTANT(BAD_ARGUMENT);
  TRY(check_tokens(options->stop, options->stop_count));
  return check_inputs(options->sizes, options->inputs, &last);
}

static Status check_prompts(Text *text) {
  text->shortest = CAPACITY;
  for (int64_t row = 0; row < text->rows; row++) {
    int64_t length = text->lengths[row];
    if (length < 1) return CONSTANT(BAD_ARGUMENT);
    if (length > CAPACITY || text->count > CAPACITY - length) return CONSTANT(TOO_LONG);
    TRY(check_tokens(text->prompts[row], length));
    text->shortest = least(text->shortest, length);
    if (length + text->count - 1 > text->last) text->last = length + text->count - 1;
  }
  return CONSTANT(OK);
}

static Status write_in_turn(Model *model, Text *text) {
  TRY(take_turn(model));
  Status status = enter(model->device);
  if (!status) status = write_text(model, text), leave(model->device);
  return end_turn(model, status);
}

Status PUBLIC(generate)(Model *model, int64_t rows, const int32_t *const *prompts, const int64_t *lengths,
                        int64_t max_new_tokens, const Options *options, int32_t *tokens, int64_t *counts) {
  if (!model || !prompts || !lengths || !tokens || !counts || rows < 1 || rows > ROWS || max_new_tokens < 0)
    return CONSTANT(BAD_ARGUMENT);
  Text text = {.options = options ? *options : PUBLIC(default_options)(), .prompts = prompts, .lengths = lengths,
               .rows = rows, .count = max_new_tokens, .counts = counts, .tokens = tokens, .unfinished = (int)rows};
  memset(counts, 0, sizeof *counts * rows);
  TRY(check_options(&text.options));
  TRY(check_prompts(&text));
  if (!max_new_tokens) return CONSTANT(OK);
  text.words = malloc(sizeof(int32_t) * ROWS * ((size_t)CAPACITY + VOCABULARY));
  Status status = text.words ? write_in_turn(model, &text) : CONSTANT(NO_MEMORY);
  return free(text.words), status;
}
