// Packs records into chunks, and writes the trace file. The format is in docs/trace.md.
#pragma once

#include <instrument/own_file.h>
#include <instrument/support.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "events.h"
#include "protocol.h"

namespace trace {

// The fields that records of a chunk have in common. A chunk usually has few shapes.
struct Shape {
  uint32_t site, launch, lanes;
  int32_t stride, pitch;
  uint8_t width, size, space, kind, form, has_sizes, value_words, unused[5];
};
static_assert(sizeof(Shape) == 32);

struct Row {
  uint64_t head;  // its shape, warp and block
  uint64_t address;
};
static_assert(sizeof(Row) == 16);

template <class T>
uint64_t word_of(const T& object, unsigned index) {
  uint64_t word;
  memcpy(&word, reinterpret_cast<const char*>(&object) + sizeof word * index, sizeof word);
  return word;
}

// One trace file, and the chunk that is being filled for it. It is not thread-safe.
class Writer {
 public:
  using OnWritten = void (*)(const Shape& shape, uint64_t accesses);

  Writer(Events& events, uint64_t most_bytes, OnWritten on_written,
         const instrument::Session* session)
      : events_(events), session_(session), room_(most_bytes), on_written_(on_written) {}

  void add(const Record& record, Rows rows, const uint64_t* lists) {
    add(record, rows, lists, record.warp);
  }

  // Adds a record from a block of more warps than a record can number.
  void add(const Record& record, Rows rows, const uint64_t* lists, uint8_t warp) {
    unsigned list_words = record.list_words();
    uint64_t most_bytes = sizeof(Shape) + sizeof(Row) + 8 * list_words;
    is_capped_ |= most_bytes > room_;
    if (is_closed()) return drop(__builtin_popcount(record.lanes));
    uint64_t shape = number_of(record, rows);
    ++uses_[shape];
    Row& row = rows_.emplace_back();
    row.head = shape | uint64_t{warp} << 16 | uint64_t{record.block} << 24;
    row.address = record.address;
    if (list_words) lists_.insert(lists_.end(), lists, lists + list_words);
    room_ -= sizeof(Row) + 8 * list_words;
    if (rows_.size() == kMostRows || lists_.size() >= kMostListWords) flush();
  }

  void drop(uint64_t accesses) { (error_.empty() ? capped_ : unwritten_) += accesses; }

  // Writes all that is pending. The events go first, since they describe the sites and launches
  // that the records name.
  void flush() {
    for (const Shape& shape : shapes_) events_.describe_site(shape.site);
    std::string text = events_.take();
    text.resize(instrument::round_up(text.size(), 8), '\n');
    if (!text.empty()) write_chunk(kEvents, 0, 0, {{text.data(), text.size()}});
    if (rows_.empty()) return;
    write_chunk(kAccesses, shapes_.size(), rows_.size(),
                {piece_of(shapes_), piece_of(rows_), piece_of(lists_)});
    for (size_t index = 0; index < shapes_.size(); ++index) {
      uint64_t accesses = uint64_t{uses_[index]} * __builtin_popcount(shapes_[index].lanes);
      error_.empty() ? on_written_(shapes_[index], accesses) : drop(accesses);
    }
    shapes_.clear(), uses_.clear(), rows_.clear(), lists_.clear();
    ++flushes_;
  }

  void close_file() { file_.close(); }

  bool is_closed() const { return is_capped_ || !error_.empty(); }
  const std::string& error() const { return error_; }
  uint64_t capped() const { return capped_; }
  uint64_t unwritten() const { return unwritten_; }

 private:
  static constexpr uint32_t kFormat = 1, kEvents = 1, kAccesses = 2;
  static constexpr size_t kMostRows = 1 << 16, kMostListWords = 1 << 17;
  static constexpr unsigned kCacheBits = 10;

  struct Cached {
    uint64_t key[4];
    uint64_t flushes;  // it is valid within one chunk
    unsigned number;
  };

  template <class T>
  static iovec piece_of(std::vector<T>& items) {
    return {items.data(), items.size() * sizeof(T)};
  }

  // Returns the number of a record's shape. It runs for every record, so it compares whole words,
  // and builds a shape only if it is new.
  unsigned number_of(const Record& record, Rows rows) {
    Record own = {};
    --own.warp, --own.nonzero_words, --own.block;  // all the bits that are not part of a shape
    const uint64_t key[] = {word_of(record, 0) & ~word_of(own, 0), word_of(record, 1),
                            word_of(record, 2) & ~word_of(own, 2), word_of(rows, 0)};
    uint64_t hash = (key[0] + 31 * key[1] + 977 * key[2] + key[3]) * 0x9E3779B97F4A7C15;
    Cached& cached = cache_[hash >> (64 - kCacheBits)];
    if (cached.flushes != flushes_ || cached.key[0] != key[0] || cached.key[1] != key[1] ||
        cached.key[2] != key[2] || cached.key[3] != key[3])
      cached = {{key[0], key[1], key[2], key[3]}, flushes_, add_shape(record, rows)};
    return cached.number;
  }

  __attribute__((noinline)) unsigned add_shape(const Record& record, Rows rows) {
    Shape& shape = shapes_.emplace_back();
    shape.site = record.site, shape.launch = record.launch, shape.lanes = record.lanes;
    shape.stride = record.stride, shape.pitch = rows.pitch;
    shape.width = record.form == kRows ? rows.width : kLanes;
    shape.size = record.size, shape.space = record.space, shape.kind = record.kind;
    shape.form = record.form, shape.has_sizes = record.has_sizes;
    shape.value_words = record.value_words;
    uses_.push_back(0);
    room_ -= sizeof shape;
    return shapes_.size() - 1;
  }

  void write_chunk(uint32_t type, uint64_t shapes, uint64_t rows, std::vector<iovec> pieces) {
    if (!file_.is_open() && error_.empty()) open_file();
    uint64_t words = 0, sum = 0;
    for (const iovec& piece : pieces) {
      words += piece.iov_len / 8;
      for (size_t offset = 0; offset < piece.iov_len; offset += 8) {
        uint64_t word;
        memcpy(&word, static_cast<const char*>(piece.iov_base) + offset, sizeof word);
        sum += word;
      }
    }
    uint64_t header[4] = {type | words << 32, shapes | rows << 32, sum, 0};
    header[3] = ~(header[0] + header[1] + header[2]);
    write_all({header, sizeof header});
    for (const iovec& piece : pieces) write_all(piece);
    whole_bytes_ += sizeof header + 8 * words;
  }

  void open_file() {
    path_ = instrument::results_file("trace", session_);
    if (path_.empty()) return fail("there is no results folder");
    file_.adopt(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644), path_);
    if (!file_.is_open()) return fail(strerror(errno));
    struct {
      char magic[8];
      uint32_t format, pid;
    } header = {{'G', 'P', 'U', 'T', 'R', 'A', 'C', 'E'}, kFormat, uint32_t(getpid())};
    write_all({&header, sizeof header});
    whole_bytes_ = sizeof header;
  }

  void write_all(iovec piece) {
    std::string_view bytes(static_cast<char*>(piece.iov_base), piece.iov_len);
    if (error_.empty() && !instrument::write_all(file_.descriptor(), bytes)) fail(strerror(errno));
  }

  void fail(const std::string& cause) {
    error_ = "cannot write the trace" + (path_.empty() ? "" : " " + path_) + ": " + cause;
    // Giving back the unfinished chunk leaves room on a full disk for the other results to say so.
    if (file_.is_open() && ftruncate(file_.descriptor(), whole_bytes_))
      error_ += ", nor shorten it";
    instrument::mark_incomplete(error_);
  }

  Events& events_;
  const instrument::Session* session_;
  uint64_t room_;
  OnWritten on_written_;
  std::vector<Shape> shapes_;
  std::vector<uint32_t> uses_;
  std::vector<Row> rows_;
  std::vector<uint64_t> lists_;
  std::array<Cached, 1 << kCacheBits> cache_{};
  uint64_t flushes_ = 1;
  std::string path_, error_;
  instrument::OwnFile file_;
  off_t whole_bytes_ = 0;
  bool is_capped_ = false;
  uint64_t capped_ = 0, unwritten_ = 0;
};

}  // namespace trace
