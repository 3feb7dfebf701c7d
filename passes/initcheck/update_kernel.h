// The kernel that follows the host's allocations, copies and memsets in the shadow.
#pragma once

#include "marks.h"

namespace initcheck {

// Some bytes of one cell of global memory.
struct Cell {
  uint64_t address;
  Bytes bytes;
  Page* page;

  INSTRUMENT_DEVICE uint32_t* marks() const { return marks_in(page, address); }
  INSTRUMENT_DEVICE Owner& owner() const { return *owner_in(page, address); }
  INSTRUMENT_DEVICE uint32_t* words() const { return reinterpret_cast<uint32_t*>(address); }

  INSTRUMENT_DEVICE void poison() const {
    if (bytes == ~0u) {
      uint4* halves = reinterpret_cast<uint4*>(address);
      halves[0] = halves[1] = {kPoison, kPoison, kPoison, kPoison};
      return;
    }
    for (unsigned word = 0; word < kCellBytes / 4; ++word)
      if (bytes >> 4 * word & kWord) words()[word] = kPoison;
  }

  // Marks the words that a copy will partly replace, if they are written. A write that left no
  // marks may have covered the rest.
  INSTRUMENT_DEVICE void settle_edges() const {
#pragma nounroll
    for (unsigned shift = 0; shift < kCellBytes; shift += 4) {
      Bytes part = bytes >> shift & kWord;
      if (!part || part == kWord) continue;
      if (!unwritten_in(load_word(address + shift), load_volatile(marks()) >> shift))
        atomicOr(marks(), kWord << shift);
    }
  }

  // Returns the bytes of the words that it holds whole.
  INSTRUMENT_DEVICE Bytes inner() const { return ~whole_words(~bytes); }

  // Returns those of them that are in words of poison.
  INSTRUMENT_DEVICE Bytes poisoned() const {
    Bytes found = 0;
    for (unsigned shift = 0; shift < kCellBytes; shift += 4)
      if (inner() >> shift & 1 && words()[shift / 4] == kPoison) found |= kWord << shift;
    return found;
  }

  INSTRUMENT_DEVICE void set_written(Bytes written) const {
    if (is_tracked_by_word(owner())) written = whole_words(written);
    if (bytes == ~0u) {
      *marks() = written;
      return;
    }
    if (bytes & ~written) atomicAnd(marks(), ~(bytes & ~written));
    atomicOr(marks(), written);
  }

  // Gives a copy's destination the marks of its source. In the copy, this cell's first byte stands
  // for the one at `source`.
  INSTRUMENT_DEVICE void carry(uint64_t source) const {
    unsigned first = __ffs(bytes) - 1;
    Bytes blank = 0;
    for_each_word(source + first, __popc(bytes), [&](uint64_t word, Bytes part, int done) {
      uint32_t content = *reinterpret_cast<const uint32_t*>(word);
      if (!(poisoned_in(content) & part)) return;
      if (Marks marks = global_marks(word))
        blank |= (unwritten_in(content, marks.get()) & part) >> (__ffs(part) - 1) << (first + done);
    });
    set_written(bytes & ~blank);
    for (; source % 4 && blank; blank &= blank - 1) {  // the poison arrived out of step
      unsigned at = __ffs(blank) - 1;
      reinterpret_cast<uint8_t*>(address)[at] = kPoison >> 8 * (at % 4);
    }
  }

  INSTRUMENT_DEVICE Bytes unwritten() const {
    Bytes blank = 0, marked = *marks();
    for (unsigned shift = 0; shift < kCellBytes && bytes & ~marked; shift += 4)
      if (bytes >> shift & kWord)
        blank |= unwritten_in(words()[shift / 4], marked >> shift) << shift;
    return blank & bytes;
  }
};

INSTRUMENT_DEVICE bool is_unwritten(uint64_t byte) {
  Marks marks = global_marks(byte & -4ull);
  return marks && unwritten_in(load_word(byte & -4ull), marks.get()) >> byte % 4 & 1;
}

// Neighbouring bytes that are all unwritten.
struct Run {
  static constexpr unsigned kLongest = 32;
  uint64_t start, end;

  // Returns the least alignment that can call for so much padding; zero if it is too much.
  INSTRUMENT_DEVICE unsigned alignment() const {
    return end - start < kLongest ? 2u << (31 - __clz(end - start)) : 0;
  }
};

INSTRUMENT_DEVICE Run unwritten_run(uint64_t byte, uint64_t first, uint64_t limit) {
  Run run{byte, byte + 1};
#pragma nounroll
  while (run.alignment() && run.start > first && is_unwritten(run.start - 1)) --run.start;
#pragma nounroll
  while (run.alignment() && run.end < limit && is_unwritten(run.end)) ++run.end;
  return run;
}

// Returns whether some struct would have a hole at an unwritten byte of a row: alignment explains
// the run that it lies in, and the row is one small struct, or has the same run in the next.
INSTRUMENT_DEVICE bool is_hole_of_any_struct(uint64_t byte, uint64_t row, uint64_t width) {
  constexpr unsigned kLargestAlone = 64, kLargestElement = 1024;
  Run run = unwritten_run(byte, row, row + width);
  unsigned step = run.alignment();
  if (run.start == row || !step || ((run.end - row) | width) % step) return false;
  if (width <= kLargestAlone) return true;
#pragma nounroll
  for (unsigned period = step; period <= kLargestElement && period < width; period += step) {
    uint64_t other = byte - row >= period ? byte - period : byte + period;
    if (width % period || !is_unwritten(other)) continue;
    if (unwritten_run(other, row, row + width).end - other == run.end - byte) return true;
  }
  return false;
}

// Returns whether an unwritten byte of a row is taken for padding: the row could be an array of a
// struct that has a hole there, and an element nearby, if there is one, has it unwritten too.
INSTRUMENT_DEVICE bool is_padding(uint64_t byte, uint64_t row, uint64_t width) {
  constexpr unsigned kNearby = 8;
#pragma nounroll
  for (const Hole* hole = initcheck_state.holes; hole->period; ++hole) {
    if (!hole->end && is_hole_of_any_struct(byte, row, width)) return true;
    if (width % hole->period ||
        (byte - row) % hole->period - hole->start >= hole->end - hole->start)
      continue;
    if (width == hole->period) return true;
#pragma nounroll
    for (uint64_t away = hole->period; away <= kNearby * hole->period; away += hole->period)
      if ((byte - row >= away && is_unwritten(byte - away)) ||
          (byte - row + away < width && is_unwritten(byte + away)))
        return true;
  }
  return false;
}

INSTRUMENT_DEVICE void inspect(const Cell& cell, uint64_t row, const ShadowUpdate& update) {
  unsigned long long* lowest = initcheck_state.inspections + update.inspection;
  for (Bytes blank = cell.unwritten(); blank; blank &= blank - 1) {
    uint64_t byte = cell.address + __ffs(blank) - 1;
    if (~byte <= load_volatile(lowest)) return;
    if (!is_padding(byte, row, update.width)) atomicMax(lowest, ~byte);
  }
}

}  // namespace initcheck

extern "C" __global__ void initcheck_update(initcheck::ShadowUpdate update) {
  using namespace initcheck;
  if (update.operation == ShadowUpdate::announce) {
    if (uint64_t found = atomicExch(initcheck_state.inspections + update.inspection, 0))
      instrument::send(kCopyMessage, {0}, UnwrittenCopy{~found, update.owner, update.site});
    return;
  }
  uint64_t in_row = update.cells_in_row(), total = in_row * update.rows * update.slices;
#pragma nounroll
  for (uint64_t index = blockIdx.x * blockDim.x + threadIdx.x; index < total;
       index += gridDim.x * blockDim.x) {
    uint64_t column = index, row = 0, slice = 0;
    if (index >= in_row) {
      row = index / in_row, column = index - row * in_row;
      slice = row / update.rows, row -= slice * update.rows;
    }
    uint64_t start = update.address + slice * update.slice_pitch + row * update.pitch;
    uint64_t end = start + update.width;
    bool is_last_edge = update.is_of_edges() && column;
    uint64_t address =
        (is_last_edge ? end - 1 : start + column * kCellBytes) & -uint64_t(kCellBytes);
    if (address >= end) continue;
    Cell cell{address, overlap(address, start, end), find_page(address)};
    if (!cell.page) continue;
    switch (update.operation) {
      case ShadowUpdate::poison:
        cell.poison();
        [[fallthrough]];
      case ShadowUpdate::unmark:
        *cell.marks() = 0;
        [[fallthrough]];
      case ShadowUpdate::release:
        cell.owner() = update.owner;
        break;
      case ShadowUpdate::adopt:
        cell.owner() = update.owner;
        atomicOr(cell.marks(), whole_words(cell.bytes));
        break;
      case ShadowUpdate::settle_edges:
        cell.settle_edges();
        break;
      case ShadowUpdate::mark_edges:
        cell.settle_edges();
        atomicOr(cell.marks(), cell.bytes & ~cell.inner());
        break;
      case ShadowUpdate::mark_unpoisoned:
        cell.set_written(cell.bytes & ~cell.poisoned());
        break;
      case ShadowUpdate::unmark_unpoisoned:  // a word that is wholly marked, and not poison, needs
                                             // no marks
        atomicAnd(cell.marks(), ~(cell.inner() & ~cell.poisoned() & ~whole_words(~*cell.marks())));
        break;
      case ShadowUpdate::write:
        cell.set_written(cell.bytes);
        break;
      case ShadowUpdate::inspect:
        inspect(cell, start, update);
        break;
      case ShadowUpdate::announce:
        break;
      case ShadowUpdate::carry:
        cell.carry(update.source + slice * update.source_slice_pitch + row * update.source_pitch +
                   address - start);
    }
  }
}
