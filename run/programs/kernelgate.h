/* kernelgate.h: makes a C99 or C++ program a kernel that `gate` can check. `gate header` writes it.
 *
 *     static const char *softmax(const kg_case *c) {
 *       const kg_tensor *x = kg_get(c, "x"), *y = kg_get(c, "y");
 *       ...                        read x->data, and fill y->data
 *       return NULL;               or the reason to skip this case
 *     }
 *
 *     int main(void) {
 *       const kg_kernel kernels[] = {{"softmax", softmax, "scale"}};
 *       return kg_serve(kernels, 1);
 *     }
 *
 * Run it with `gate run FILE.h5 -- ./program`, or as `./program < cases.txt` in a folder from
 * `gate export --format raw`. The host must be little-endian.
 */
#ifndef KERNELGATE_H
#define KERNELGATE_H

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  KG_BAND = 4096, /* bytes of canaries on each side of a tensor's data */
  KG_MOST_AXES = 8,
  KG_MOST_TENSORS = 32,
  KG_MOST_PARAMS = 32,
  KG_NAME = 64, /* as in the formats of kg_parse_line */
  KG_LINE = 4096
};

typedef struct {
  char name[KG_NAME];
  char dtype[KG_NAME]; /* such as f32, bf16, e4m3 or i32: see kg_element_bytes */
  int rank;
  size_t shape[KG_MOST_AXES];
  size_t bytes;
  void *data; /* row-major, on a 256-byte boundary; an output starts out poisoned */

  int is_input, is_output; /* state is both: the kernel updates its data in place */
  int is_optional;
  void *allocation;
} kg_tensor;

typedef struct {
  char id[KG_LINE], op[KG_NAME];

  char folder[KG_LINE];
  int kernel; /* which of its operation's, from 1; 0 if the case does not say */
  int poison, tensor_count, param_count;
  kg_tensor tensors[KG_MOST_TENSORS];
  struct {
    char name[KG_NAME], value[KG_NAME];
  } params[KG_MOST_PARAMS];
} kg_case;

typedef struct {
  const char *op;
  const char *(*run)(const kg_case *);
  const char *options; /* the optional inputs, parameters and outputs that it takes, spaced */
} kg_kernel;

/* ---- For kernels ---- */

/* One line of the protocol, as in kg_say("device", name). */
static inline void kg_say(const char *word, const char *text) {
  printf("kernelgate: %s %s\n", word, text);
  fflush(stdout);
}

/* For `gate bench`: how long the launch alone took, without any copies. Of several, the median
 * counts. */
static inline void kg_report_time(double seconds) {
  char text[KG_NAME];
  snprintf(text, sizeof text, "%.9g", seconds);
  kg_say("time", text);
}

/* Ends the program, and the case with this message. The next case gets a new process. */
static inline void kg_abort(const char *format, ...) {
  char text[2 * KG_LINE];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  kg_say("abort", text);
  exit(EXIT_FAILURE);
}

/* An optional tensor; NULL if the case has none of that name. */
static inline const kg_tensor *kg_find(const kg_case *c, const char *name) {
  for (int i = 0; i < c->tensor_count; i++)
    if (!strcmp(c->tensors[i].name, name)) return &c->tensors[i];
  return NULL;
}

/* An optional parameter; NULL if it has no value. Name a dict's entry as in "scaling.factor". */
static inline const char *kg_find_text(const kg_case *c, const char *name) {
  for (int i = 0; i < c->param_count; i++)
    if (!strcmp(c->params[i].name, name)) return c->params[i].value;
  return NULL;
}

static inline void kg_abort_missing(const kg_case *c, const char *kind, const char *name) {
  char names[(KG_MOST_TENSORS + KG_MOST_PARAMS) * KG_NAME + 1] = "";
  for (int i = 0; i < c->tensor_count; i++) strcat(strcat(names, " "), c->tensors[i].name);
  for (int i = 0; i < c->param_count; i++) strcat(strcat(names, " "), c->params[i].name);
  kg_abort("no %s is called '%s'; the case has%s", kind, name, names);
}

/* An input, an output or a state. */
static inline const kg_tensor *kg_get(const kg_case *c, const char *name) {
  if (!kg_find(c, name)) kg_abort_missing(c, "tensor", name);
  return kg_find(c, name);
}

static inline const char *kg_text(const kg_case *c, const char *name) {
  if (!kg_find_text(c, name)) kg_abort_missing(c, "parameter", name);
  return kg_find_text(c, name);
}

/* True is 1, and false is 0. */
static inline double kg_number(const kg_case *c, const char *name) {
  char *end;
  double value = strtod(kg_text(c, name), &end);
  if (*end) kg_abort("%s is %s, which is no number", name, kg_text(c, name));
  return value;
}

static inline int kg_is(const kg_tensor *t, const char *dtype) { return !strcmp(t->dtype, dtype); }

static inline float kg_float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float kg_e4m3_value(uint32_t bits) {
  uint32_t size = bits & 0x7F;
  float value = size < 8 ? (float)size / 512
                         : kg_float_of(size == 0x7F ? 0x7FC00000 : (size << 20) + (120u << 23));
  return bits >> 7 ? -value : value;
}

/* Element i of an f32, f16, bf16 or e4m3 tensor. */
static inline float kg_load(const kg_tensor *t, size_t i) {
  if (kg_is(t, "f32")) return ((const float *)t->data)[i];
  if (kg_is(t, "e4m3")) return kg_e4m3_value(((const uint8_t *)t->data)[i]);
  if (!kg_is(t, "f16") && !kg_is(t, "bf16")) kg_abort("kg_load: %s is %s", t->name, t->dtype);
  uint32_t bits = ((const uint16_t *)t->data)[i], size = bits & 0x7FFF;
  if (kg_is(t, "bf16")) return kg_float_of(bits << 16);
  float value = size < 0x400    ? (float)size / (1 << 24)
                : size < 0x7C00 ? kg_float_of((size << 13) + (112u << 23))
                                : kg_float_of(size << 13 | 0x7F800000);
  return bits >> 15 ? -value : value;
}

/* bits / 2^shift, to nearest even. */
static inline uint32_t kg_shift_rounding(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint32_t kg_f16_size(uint32_t size) {
  int exponent = (int)(size >> 23) - 127;
  if (exponent > 15) return 0x7C00;
  if (exponent >= -14) return kg_shift_rounding(size - (112u << 23), 13);
  return exponent < -25 ? 0 : kg_shift_rounding((size & 0x7FFFFF) | 0x800000, -1 - exponent);
}

/* Sets element i of an f32, f16 or bf16 tensor, rounding to nearest even. */
static inline void kg_store(const kg_tensor *t, size_t i, float value) {
  if (kg_is(t, "f32")) {
    ((float *)t->data)[i] = value;
    return;
  }
  if (!kg_is(t, "f16") && !kg_is(t, "bf16")) kg_abort("kg_store: %s is %s", t->name, t->dtype);
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint32_t size = bits & 0x7FFFFFFF;
  if (size > 0x7F800000) size = 0x7FFF;
  else size = kg_is(t, "f16") ? kg_f16_size(size) : kg_shift_rounding(size, 16);
  ((uint16_t *)t->data)[i] = (uint16_t)((bits >> 16 & 0x8000) | size);
}

/* ---- The protocol ---- */

static inline int kg_has_word(const char *words, const char *word) {
  for (size_t length; words && *words; words += length + !!words[length]) {
    length = strcspn(words, " ");
    if (length == strlen(word) && !strncmp(words, word, length)) return 1;
  }
  return 0;
}

static inline size_t kg_element_bytes(const kg_tensor *t) {
  if (kg_is(t, "f64") || kg_is(t, "i64")) return 8;
  if (kg_is(t, "f32") || kg_is(t, "i32") || kg_is(t, "u32")) return 4;
  if (kg_is(t, "f16") || kg_is(t, "bf16")) return 2;
  if (!kg_has_word("e5m2 e4m3 e8m0 e2m1 i8 u8 bool", t->dtype))
    kg_abort("%s has an unknown type", t->name);
  return 1;
}

static inline void kg_parse_shape(kg_tensor *t, char *sizes) {
  t->bytes = kg_element_bytes(t);
  for (char *word = strtok(sizes, " "); word; word = strtok(NULL, " ")) {
    unsigned long long size = strtoull(word, NULL, 10);
    if (word[strspn(word, "0123456789")] || t->rank == KG_MOST_AXES ||
        size > SIZE_MAX / 2 / (t->bytes ? t->bytes : 1))
      kg_abort("%s has an absurd shape", t->name);
    t->bytes *= t->shape[t->rank++] = (size_t)size;
  }
  if (!t->rank) kg_abort("%s has no shape", t->name);
}

/* Lines of an unknown kind are left for later versions. */
static inline void kg_parse_line(kg_case *c, char *line) {
  int is_state = !strncmp(line, "state ", 6), is_optional = !strncmp(line, "optional ", 9), end = 0;
  int is_input = is_state || !strncmp(line, "input ", 6);
  int is_output = is_state || is_optional || !strncmp(line, "output ", 7);
  if (is_input || is_output) {
    if (c->tensor_count == KG_MOST_TENSORS) kg_abort("the case has too many tensors");
    kg_tensor *t = &c->tensors[c->tensor_count++];
    t->is_input = is_input;
    t->is_output = is_output;
    t->is_optional = is_optional;
    sscanf(line, "%*s %63[A-Za-z0-9_] %63s%n", t->name, t->dtype, &end);
    if (!end) kg_abort("cannot read the line '%s'", line);
    kg_parse_shape(t, line + end);
  } else if (!strncmp(line, "param ", 6)) {
    if (c->param_count == KG_MOST_PARAMS) kg_abort("the case has too many parameters");
    int i = c->param_count++;
    sscanf(line, "param %63s %63[^\n]%n", c->params[i].name, c->params[i].value, &end);
    if (!end || line[end]) kg_abort("cannot read the line '%s'", line);
  } else if (!strncmp(line, "case ", 5)) {
    strcpy(c->id, line + 5);
  } else if (!strncmp(line, "poison ", 7)) {
    c->poison = (int)(strtol(line + 7, NULL, 10) & 0xFF);
  } else if (!strncmp(line, "kernel ", 7)) {
    c->kernel = (int)strtol(line + 7, NULL, 10);
  } else if (!strncmp(line, "op ", 3)) {
    sscanf(line, "op %63s", c->op);
  }
}

static inline int kg_read_line(FILE *file, char line[KG_LINE]) {
  if (!fgets(line, KG_LINE, file)) return 0;
  if (strlen(line) == KG_LINE - 1) kg_abort("a line is too long");
  line[strcspn(line, "\r\n")] = 0;
  return 1;
}

static inline const char *kg_path(const kg_case *c, const char *name, const char *suffix) {
  static char path[2 * KG_LINE];
  snprintf(path, sizeof path, "%s/%s.%s", c->folder, name, suffix);
  return path;
}

static inline FILE *kg_open(const char *path, const char *mode) {
  FILE *file = fopen(path, mode);
  if (!file) kg_abort("cannot open %s", path);
  return file;
}

static inline void kg_read_manifest(kg_case *c) {
  char line[KG_LINE];
  FILE *file = kg_open(kg_path(c, "case", "txt"), "r");
  if (!kg_read_line(file, line) || strcmp(line, "kernelgate 1"))
    kg_abort("%s is not of version 1", kg_path(c, "case", "txt"));
  while (kg_read_line(file, line)) kg_parse_line(c, line);
  fclose(file);
}

/* Round an input it is NaN, so that a stray read spoils the result. */
static inline int kg_canary(const kg_tensor *t) { return t->is_input ? 0xFF : 0xA5; }

static inline const char *kg_output_path(const kg_case *c, const kg_tensor *t) {
  return kg_path(c, t->name, t->is_input ? "new.bin" : "bin");
}

/* Forgets the optional outputs that the kernel does not name, and every earlier run's answer. */
static inline void kg_clear_outputs(kg_case *c, const char *options) {
  int kept = 0;
  for (int i = 0; i < c->tensor_count; i++) {
    const kg_tensor t = c->tensors[i];
    if (t.is_output) remove(kg_output_path(c, &t));
    if (!t.is_optional || kg_has_word(options, t.name)) c->tensors[kept++] = t;
  }
  c->tensor_count = kept;
}

static inline void kg_set_up(const kg_case *c, kg_tensor *t) {
  const char *path = kg_path(c, t->name, "bin");
  t->allocation = malloc(t->bytes + 2 * KG_BAND + 255);
  if (!t->allocation) kg_abort("no memory for %s", t->name);
  char *data = (char *)t->allocation + (256 - (uintptr_t)t->allocation % 256) % 256 + KG_BAND;
  memset(data - KG_BAND, kg_canary(t), KG_BAND);
  memset(data + t->bytes, kg_canary(t), KG_BAND);
  t->data = data;
  if (!t->is_input) {
    memset(data, c->poison, t->bytes);
    return;
  }
  FILE *file = kg_open(path, "rb");
  if (fread(data, 1, t->bytes, file) != t->bytes || fgetc(file) != EOF)
    kg_abort("%s has not the size of its shape", path);
  fclose(file);
}

static inline int kg_is_unchanged(const kg_case *c, const kg_tensor *t) {
  char part[KG_LINE];
  FILE *file = kg_open(kg_path(c, t->name, "bin"), "rb");
  size_t same = 0, size;
  while ((size = fread(part, 1, sizeof part, file)) && size <= t->bytes - same &&
         !memcmp(part, (const char *)t->data + same, size))
    same += size;
  fclose(file);
  return same == t->bytes;
}

/* What the kernel did wrong to a tensor's memory; NULL if nothing. */
static inline const char *kg_damage(const kg_case *c, const kg_tensor *t) {
  const unsigned char *data = (const unsigned char *)t->data;
  unsigned char band[KG_BAND];
  memset(band, kg_canary(t), KG_BAND);
  if (memcmp(data + t->bytes, band, KG_BAND)) return "fail wrote past the end of";
  if (memcmp(data - KG_BAND, band, KG_BAND)) return "fail wrote before the start of";
  return t->is_output || kg_is_unchanged(c, t) ? NULL : "fail modified its input";
}

static inline void kg_write(const kg_case *c, const kg_tensor *t) {
  const char *path = kg_output_path(c, t);
  FILE *file = kg_open(path, "wb");
  if (fwrite(t->data, 1, t->bytes, file) != t->bytes || fclose(file))
    kg_abort("cannot write %s", path);
}

static inline int kg_count_for(const char *op, const kg_kernel *kernels, int count) {
  int found = 0;
  for (int i = 0; i < count; i++) found += !strcmp(kernels[i].op, op);
  return found;
}

/* An exported case has room for one kernel's outputs, and leaves the choice to the environment. */
static inline const kg_kernel *kg_choose(const kg_case *c, const kg_kernel *kernels, int count) {
  int found = kg_count_for(c->op, kernels, count), chosen = found == 1 ? 1 : c->kernel;
  const char *asked = getenv("KG_KERNEL");
  if (!chosen && asked) chosen = (int)strtol(asked, NULL, 10);
  for (int i = 0; i < count; i++)
    if (!strcmp(kernels[i].op, c->op) && kg_count_for(c->op, kernels, i + 1) == chosen)
      return &kernels[i];
  if (found) kg_abort("it has %d kernels for %s: set KG_KERNEL to one's number", found, c->op);
  return NULL;
}

static inline void kg_answer(const kg_case *c, const kg_kernel *kernel) {
  const char *skip = kernel ? kernel->run(c) : "the program has no kernel for it";
  if (skip) {
    kg_say("skip", skip);
    return;
  }
  for (int i = 0; i < c->tensor_count; i++) {
    const char *damage = kg_damage(c, &c->tensors[i]);
    if (damage) {
      kg_say(damage, c->tensors[i].name);
      return;
    }
  }
  for (int i = 0; i < c->tensor_count; i++)
    if (c->tensors[i].is_output) kg_write(c, &c->tensors[i]);
  kg_say("done", c->id);
}

/* Offers the kernels, then runs cases until standard input ends. Returns main's exit status. */
static inline int kg_serve(const kg_kernel *kernels, int count) {
  static kg_case c;
  char line[KG_LINE];
  for (int i = 0; i < count; i++) {
    const char *options = kernels[i].options;
    if (kg_count_for(kernels[i].op, kernels, count) > 1) {
      snprintf(line, sizeof line, "%d", kg_count_for(kernels[i].op, kernels, i + 1));
      kg_say("kernel", line);
    }
    snprintf(line, sizeof line, "%s %s", kernels[i].op, options ? options : "");
    kg_say("op", line);
  }
  kg_say("ready", "1");
  while (kg_read_line(stdin, line)) {
    if (!*line) continue;
    memset(&c, 0, sizeof c);
    strcpy(c.folder, line);
    kg_read_manifest(&c);
    const kg_kernel *kernel = kg_choose(&c, kernels, count);
    kg_clear_outputs(&c, kernel ? kernel->options : NULL);
    for (int i = 0; i < c.tensor_count; i++) kg_set_up(&c, &c.tensors[i]);
    kg_answer(&c, kernel);
    for (int i = 0; i < c.tensor_count; i++) free(c.tensors[i].allocation);
  }
  return EXIT_SUCCESS;
}

#endif
