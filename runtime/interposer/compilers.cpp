// Makes the compilers that start under `instrument run` add line info. That gives PTX too, since
// ptxas then copies it into each cubin, so we add no architecture: that would change which GPUs
// the output runs on, and modes such as -cubin refuse it.
#include <instrument/vendors.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "preload.h"

namespace instrument::preload {
namespace {

constexpr char kLineInfo[] = "-lineinfo";

bool is_any(const char* word, const char* one, const char* other) {
  return !strcmp(word, one) || !strcmp(word, other);
}

// With debug information, a request for lines draws a warning, which -Werror makes fatal.
bool gives_lines(const char* word) {
  return is_any(word, kLineInfo, "--generate-line-info") || is_any(word, "-G", "--device-debug");
}

// Reads nvcc's options, wherever they stand, to see whether they ask for lines already.
class NvccOptions {
 public:
  bool has_lines = false;

  void read_word(char* word, int depth) {
    Value kind = next_;
    next_ = Value::kNone;
    if (kind == Value::kNone) {
      char* value = word;
      const char* name = strsep(&value, "=");
      has_lines |= gives_lines(name);
      kind = value_of(name);
      if (!value) next_ = kind;
      word = value;
    }
    while (const char* item = strsep(&word, kind == Value::kFiles ? "," : ", ")) {
      if (kind == Value::kFiles) read_file(item, depth + 1);
      if (kind == Value::kForPtxas) has_lines |= is_any(item, "-g", "--device-debug");
    }
  }

  // Splits at white space outside quotes, in place.
  void read_text(char* text, int depth) {
    while (*(text += strspn(text, kSpace))) {
      char *word = text, *end = text;
      for (bool is_quoted = false; *text && (is_quoted || !strchr(kSpace, *text)); ++text) {
        if (*text == '"')
          is_quoted = !is_quoted;
        else
          *end++ = *text == '\\' && text[1] ? *++text : *text;
      }
      if (*text) ++text;
      *end = '\0';
      read_word(word, depth);
    }
  }

 private:
  enum class Value { kNone, kFiles, kForPtxas, kForOthers };
  static constexpr char kSpace[] = " \t\r\n";
  static constexpr int kMaxDepth = 8;
  Value next_ = Value::kNone;

  static Value value_of(const char* name) {
    if (is_any(name, "-optf", "--options-file")) return Value::kFiles;
    if (is_any(name, "-Xptxas", "--ptxas-options")) return Value::kForPtxas;
    bool is_passed_on =
        !strncmp(name, "-X", 2) || (!strncmp(name, "--", 2) && strstr(name, "-options"));
    return is_passed_on ? Value::kForOthers : Value::kNone;
  }

  void read_file(const char* path, int depth) {
    struct stat status;
    // To read a pipe would take its content from nvcc.
    if (depth > kMaxDepth || stat(path, &status) || !S_ISREG(status.st_mode)) return;
    FILE* file = fopen(path, "re");
    if (!file) return;
    char* text = nullptr;
    size_t size = 0;
    bool has_text = getdelim(&text, &size, '\0', file) > 0;
    fclose(file);
    if (has_text) read_text(text, depth);
    free(text);
  }
};

__attribute__((constructor)) void add_lines_to_nvcc(int count, char** words) {
  if (count < 2 || strcmp(basename(words[0]), "nvcc")) return;
  NvccOptions options;
  auto read = [&](const char* text, void (NvccOptions::*reader)(char*, int)) {
    char* copy = text ? strdup(text) : nullptr;
    if (copy) (options.*reader)(copy, 0);
    free(copy);
  };
  const char* appended = getenv("NVCC_APPEND_FLAGS");
  read(getenv("NVCC_PREPEND_FLAGS"), &NvccOptions::read_text);
  for (int i = 1; i < count; ++i) read(words[i], &NvccOptions::read_word);
  read(appended, &NvccOptions::read_text);
  char* flags;
  if (options.has_lines || asprintf(&flags, "%s %s", appended ? appended : "", kLineInfo) < 0)
    return;
  setenv("NVCC_APPEND_FLAGS", flags, 1);
  free(flags);
}

constexpr char kCompile[] = "nvrtcCompileProgram";
constexpr int kNvrtcInternalError = 11;

using Compile = int(void* program, int count, const char* const* options);

// Their kernels stay closed anyway, and cuDNN's do not compile with line info.
bool is_vendors(const void* caller) {
  const char* file = place_of(caller).file;
  return file && is_vendors_library(file);
}

int compile_with_lines(void* real, void* program, int count, const char* const* options) {
  auto* compile = reinterpret_cast<Compile*>(real);
  if (!compile) return kNvrtcInternalError;
  bool is_left_alone = count < 0 || (count && !options);  // NVRTC refuses these itself
  for (int i = 0; i < count && !is_left_alone; ++i)
    is_left_alone = !options[i] || gives_lines(options[i]);
  auto all = static_cast<const char**>(is_left_alone ? nullptr : calloc(count + 1u, sizeof(char*)));
  if (!all) return compile(program, count, options);
  for (int i = 0; i < count; ++i) all[i] = options[i];
  all[count] = kLineInfo;
  int status = compile(program, count + 1, all);
  free(all);
  return status;
}

// A process can load several releases of NVRTC, and each needs a hook of its own.
constexpr int kReleases = 8;
void* releases[kReleases];

template <int kIndex>
int compile_with(void* program, int count, const char* const* options) {
  return compile_with_lines(releases[kIndex], program, count, options);
}

template <int kIndex = 0>
void* hook_for(void* real) {
  if constexpr (kIndex == kReleases) {
    return real;
  } else {
    void* held = __sync_val_compare_and_swap(&releases[kIndex], nullptr, real);
    if (held && held != real) return hook_for<kIndex + 1>(real);
    return reinterpret_cast<void*>(compile_with<kIndex>);
  }
}

}  // namespace

void* compiler_hook(const char* name, void* real, const void* caller) {
  return real && !strcmp(name, kCompile) && !is_vendors(caller) ? hook_for(real) : real;
}

extern "C" __attribute__((visibility("default"))) int nvrtcCompileProgram(
    void* program, int count, const char* const* options) {
  void* real = next_function(kCompile, __builtin_return_address(0));
  if (real && is_vendors(__builtin_return_address(0)))
    return reinterpret_cast<Compile*>(real)(program, count, options);
  return compile_with_lines(real, program, count, options);
}

}  // namespace instrument::preload
