// The allocations that a pool allocator has cut up. Their pieces stand in their place.
#pragma once

#include "messages.h"

namespace memcheck {

// The program's own pools. Each keeps the allocation behind it, to put back when it is dissolved.
class Pools {
 public:
  using Change = instrument::PoolChange;

  explicit Pools(Allocations& allocations) : allocations_(allocations) {}

  bool is_empty() const { return backing_.empty() && !has_tensors_; }

  // Returns the allocation that a pool was made of. Its end counts too.
  Allocation* holding(uint64_t address) {
    Allocation* found = backing_.holding(address);
    return found ? found : backing_.holding(address - 1);
  }

  // Returns whether these bytes are a heap or a whole pool, or at least its first two pieces.
  bool is_heap(uint64_t start, uint64_t size) {
    const Allocation* whole = backing_.starting_at(start);
    auto [first, last] = heaps_.equal_range(start);
    if (!whole && first == last) return false;
    auto second = allocations_.first_starting_after(start);
    return (whole && size >= whole->size) ||
           (second != allocations_.end() && size >= second->second.end() - start) ||
           std::any_of(first, last, [&](auto& heap) { return heap.second == start + size; });
  }

  // Follows one change. `object` is what the address is in, unless that is a pool.
  void apply(const Change& change, const Allocation* object) {
    uint64_t address = uint64_t(change.address);
    if (object && object->is_freed) object = nullptr;
    switch (change.what) {
      case Change::add_heap:
        return add_heap(address, change.size, object, change.site);
      case Change::remove_heap:
        return remove_heap(address);
      case Change::reset_heap:
        return reset_heap(address, change.site);
      default:
        if (change.needs_heap && !is_in_heap(address)) return;
    }
    if (change.what == Change::remove_piece) return remove_piece(address, change.site);
    if (change.what == Change::resize_piece) allocations_.erase_range(address, address + 1);
    add_piece(address, change.size, object, change.site);
  }

  // Does the same for a framework. Its segment need not be known, as a mapping's is not.
  void apply(const instrument::TensorChange& change, const Allocation* segment, int context) {
    Allocation* piece = allocations_.starting_at(change.start);
    if (change.what == change.free && piece && piece->owner == Owner::tensor)
      mark_freed(*piece, change.site);
    if (change.what == change.remove_segment && !backing_.holding(change.start))
      remove_tensors(change.start, change.start + change.size);
    if (change.what != change.allocate && change.what != change.adopt) return;
    if (segment) make_pool(*segment);
    Allocation made;
    made.start = change.start, made.size = change.size, made.owner = Owner::tensor;
    made.context = context, made.allocated_at = change.site;
    allocations_.add(made);
    has_tensors_ = true;
  }

  void remove_tensors(uint64_t start, uint64_t limit) {
    std::vector<uint64_t> starts;
    for (auto& [base, each] : allocations_.overlapping(start, limit))
      if (each.owner == Owner::tensor) starts.push_back(base);
    for (uint64_t base : starts) allocations_.erase_range(base, base + 1);
  }

  // Makes the allocation whole again.
  void dissolve(uint64_t base) {
    const Allocation* whole = backing_.starting_at(base);
    if (!whole) return;
    heaps_.erase(heaps_.lower_bound(base), heaps_.lower_bound(whole->end()));
    empty_pieces_.erase(empty_pieces_.lower_bound(base), empty_pieces_.upper_bound(whole->end()));
    allocations_.add(*whole);
    backing_.erase(base);
  }

  // Does that for the pools of one context, or with -1 of all.
  void dissolve_all(int context) {
    for (auto next = backing_.begin(); next != backing_.end();)
      if (auto at = next++; context < 0 || at->second.context == context) dissolve(at->first);
  }

  // Lets the devices' tables show the pieces that were freed. A piece is given back without a wait,
  // so kernels that look it up may still be running. Until this is called, the devices' tables show
  // it as live.
  void apply_deferred_frees() {
    for (uint64_t base : std::exchange(deferred_frees_, {}))
      if (Allocation* piece = allocations_.starting_at(base))
        piece->is_free_deferred = false, allocations_.touch(*piece);
    has_changed = false;
  }

  bool has_changed = false;  // in a way that takes memory from such kernels

 private:
  Allocation* make_pool(const Allocation& whole) {
    Allocation& kept = backing_.insert(whole);
    allocations_.erase_range(kept.start, kept.end());
    has_changed = true;
    return &kept;
  }

  void put(const Allocation& whole, uint64_t start, uint64_t end, unsigned site) {
    Allocation piece;
    piece.start = start, piece.size = end - start, piece.owner = Owner::pool;
    piece.memory = whole.memory, piece.context = whole.context, piece.allocated_at = site;
    if (start < end) allocations_.add(piece);
  }

  void add_piece(uint64_t address, uint64_t size, const Allocation* object, unsigned site) {
    Allocation* whole = holding(address);
    if (!size && whole) empty_pieces_.insert(address);
    if (!size) return;
    if (!whole && object) whole = make_pool(*object);
    if (!whole || address < whole->start || size > whole->end() - std::min(address, whole->end()))
      return instrument::report(finding("out-of-bounds", site,
                                        "the pool's piece of " + bytes(size) + " at " +
                                            hexadecimal(address) +
                                            " is not within one live allocation"));
    put(*whole, address, address + size, site);
  }

  void remove_piece(uint64_t address, unsigned site) {
    if (auto empty = empty_pieces_.find(address); empty != empty_pieces_.end())
      return void(empty_pieces_.erase(empty));
    Allocation* piece = allocations_.starting_at(address);
    if (!piece || piece->owner != Owner::pool)
      return instrument::report(
          finding("invalid-free", site, hexadecimal(address) + " is not a piece of a pool"));
    if (piece->is_freed)
      return instrument::report(finding("double-free", site,
                                        describe(*piece) + " was freed already",
                                        piece->allocated_at, piece->freed_at));
    mark_freed(*piece, site);
  }

  void mark_freed(Allocation& piece, unsigned site) {
    piece.is_freed = piece.is_quarantined = piece.is_free_deferred = has_changed = true;
    piece.freed_at = site;
    deferred_frees_.insert(piece.start);
  }

  // Starts a heap. A heap may be a part of an allocation or of a piece, whose rest stays valid. One
  // in memory that CUDA does not know is none of memcheck's business.
  void add_heap(uint64_t start, uint64_t size, const Allocation* object, unsigned site) {
    Allocation* whole = holding(start);
    if (whole) object = allocations_.holding(start);
    const Allocation* limit = whole ? whole : object;
    if (!limit || !size || start < limit->start || start >= limit->end()) return;
    if (size > limit->end() - start && limit->owner != Owner::foreign)
      instrument::report(finding(
          "out-of-bounds", site,
          "the heap " + position(start - limit->start, size, limit->size) + describe(*limit),
          limit->allocated_at));
    uint64_t end = start + std::min(size, limit->end() - start);
    Allocation outer = object && !object->is_freed ? *object : Allocation{};
    if (!whole) whole = make_pool(outer);
    allocations_.erase_range(start, end);
    if (outer.size) put(*whole, outer.start, start, outer.allocated_at);
    put(*whole, end, outer.end(), outer.allocated_at);
    heaps_.emplace(start, end);
    has_changed = true;
  }

  // Finds the innermost heap that starts at an address, which is the latest.
  std::multimap<uint64_t, uint64_t>::iterator heap_at(uint64_t start) {
    auto after = heaps_.upper_bound(start);
    return after != heaps_.begin() && std::prev(after)->first == start ? --after : heaps_.end();
  }

  void remove_heap(uint64_t start) {
    auto heap = heap_at(start);
    if (heap == heaps_.end() || !holding(start)) return;
    const Allocation& whole = *holding(start);
    put(whole, start, heap->second, whole.allocated_at);
    heaps_.erase(heap);
    if (heaps_.lower_bound(whole.start) == heaps_.lower_bound(whole.end())) dissolve(whole.start);
  }

  void reset_heap(uint64_t start, unsigned site) {
    auto heap = heap_at(start);
    if (heap == heaps_.end()) return;
    for (auto& [address, piece] : allocations_.overlapping(start, heap->second))
      if (!piece.is_freed) mark_freed(piece, site);
  }

  bool is_in_heap(uint64_t address) {
    const Allocation* whole = holding(address);
    return whole && std::any_of(heaps_.lower_bound(whole->start), heaps_.upper_bound(address),
                                [&](auto& heap) { return address < heap.second; });
  }

  Allocations& allocations_;
  instrument::AddressMap<Allocation> backing_;
  std::multimap<uint64_t, uint64_t> heaps_;  // the end of each, by its start
  std::multiset<uint64_t> empty_pieces_;
  std::set<uint64_t> deferred_frees_;
  bool has_tensors_ = false;
};

}  // namespace memcheck
