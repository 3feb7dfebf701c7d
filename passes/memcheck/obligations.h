// Decides whether a launch keeps the accesses that checks.py described within their objects.
#pragma once

#include <instrument/host.h>

#include <map>

#include "intervals.h"

namespace memcheck {

// An access that must lie within its object, and be aligned. The first three are nodes.
struct Obligation {
  int64_t offset, length, size, alignment;
  bool is_declared;
  unsigned site;
};

// A kernel's proof obligations, with the verdicts of its recent launches.
class Obligations {
 public:
  Obligations(const instrument::Json& plan, unsigned first_site)
      : has_masks_(plan["has_masks"].number) {
    for (const instrument::Json& node : plan["nodes"].items) {
      nodes_.push_back({op_named(node.at(0).text),
                        int(node.at(1).number),
                        {node.at(2).number, node.at(3).number, node.at(4).number}});
    }
    for (const instrument::Json& obligation : plan["obligations"].items)
      obligations_.push_back({obligation.at(0).number, obligation.at(1).number,
                              obligation.at(2).number, obligation.at(3).number,
                              obligation.at(4).number != 0,
                              unsigned(first_site + obligation.at(5).number)});
  }

  // Returns an obligation that fails, or null if all hold. It is one about a declared object, if
  // any of those fails. `given` has the value of each leaf that is not a dimension.
  template <class Given>
  const Obligation* unproved(dim3 grid, dim3 block, Given given) {
    const unsigned extents[] = {block.x, block.y, block.z, grid.x, grid.y, grid.z};
    Interval thread = Interval::between(0, Wide(block.x) - 1);
    auto leaf = [&](const Node& node) {
      int64_t which = node.inputs[0];
      if (node.op != Op::dimension_) return Interval::point(given(node));
      return which == 0  ? thread
             : which < 6 ? Interval::between(0, Wide(extents[which]) - 1)
                         : Interval::point(extents[which - 6]);
    };
    // Most launches repeat an earlier one, and then so does the answer.
    std::vector<Wide> inputs(extents, extents + 6);
    for (const Node& node : nodes_)
      if (node.op > Op::dimension_ && node.op < Op::any_) inputs.push_back(given(node));
    if (verdicts_.size() > kMostVerdicts) verdicts_.clear();
    auto [entry, is_new] = verdicts_.try_emplace(std::move(inputs));
    Verdict& verdict = entry->second;
    if (is_new) verdict = {first_to_fail(leaf), has_masks_};
    if (!verdict.unproved || !verdict.may_try_each_thread) return verdict.unproved;

    // A mask often ties a thread's index to a loop's counter, which intervals cannot say. Trying
    // each thread can, but is worth its time only once such launches have cost as much.
    verdict.blocks_run += uint64_t(grid.x) * grid.y * grid.z;
    if (verdict.blocks_run < kBlocksPerNode * nodes_.size() && !instrument::is_cpu_device())
      return verdict.unproved;
    verdict.may_try_each_thread = false;
    for (unsigned index = block.x; index-- > 0;) {
      thread = Interval::point(index);
      if (first_to_fail(leaf)) return verdict.unproved;
    }
    return verdict.unproved = nullptr;
  }

 private:
  static constexpr size_t kMostVerdicts = 256, kBlocksPerNode = 4;

  struct Verdict {
    const Obligation* unproved = nullptr;
    bool may_try_each_thread = false;
    uint64_t blocks_run = 0;
  };

  template <class Leaf>
  const Obligation* first_to_fail(Leaf leaf) {
    evaluate(nodes_, leaf, values_);
    const Obligation* failed = nullptr;
    for (const Obligation& obligation : obligations_)
      if ((!failed || obligation.is_declared > failed->is_declared) && !holds(obligation))
        failed = &obligation;
    return failed;
  }

  bool holds(Obligation obligation) const {
    Interval offset = values_[obligation.offset], length = values_[obligation.length],
             size = values_[obligation.size];
    if (offset.is_empty() || length.is_empty() || size.is_empty()) return true;
    return offset.low >= 0 && length.low >= 0 && offset.high + length.high <= size.low &&
           offset.low % obligation.alignment == 0 && offset.stride % obligation.alignment == 0;
  }

  bool has_masks_;
  std::vector<Node> nodes_;
  std::vector<Obligation> obligations_;
  std::vector<Interval> values_;
  std::map<std::vector<Wide>, Verdict> verdicts_;
};

}  // namespace memcheck
