// memcheck on the host: sets devices up, resolves each launch, and turns faults into findings.
#include <instrument/tally.h>

#include <memory>
#include <mutex>
#include <thread>

#include "arrays.h"
#include "copies.h"
#include "frees.h"
#include "launch_plan.h"
#include "nvtx.h"
#include "textures.h"

namespace memcheck {
namespace {

using instrument::Kind;
using instrument::Module;
using instrument::PoolChange;

constexpr unsigned kProblems = unsigned(Problem::count);
// Blocks are rounded up to a power of two, and the rest of the arena is the heap's quarantine.
constexpr uint64_t kArenaForEachHeapByte = 3;
constexpr std::chrono::seconds kLongestWaitForReaders{10};

// memcheck's state in one context.
struct Device {
  explicit Device(int number) : table(number) {}
  DeviceTable table;
  Mailbox* mailbox = nullptr;
  Mailbox* mapped_mailbox = nullptr;
  Heap heap{};
  std::map<Module*, unsigned long long*> counts;
  std::multimap<Module*, uint64_t> variables;
  instrument::PendingWork readers;  // launches that use the table, once there is a pool
};

// memcheck's observer.
class Memcheck final : public instrument::Observer {
 public:
  cudaError_t place(const Event& event, const Allocate& allocate) override {
    Placement placement;
    cudaError_t status = placer_.place(event, allocate, placement);
    if (status == cudaErrorMemoryAllocation) {  // it must not fail for our sake
      placement = {};
      if (release_memory()) status = allocate(kMargin);
      if (status) status = allocate(0);
    }
    std::lock_guard lock(mutex_);
    if (!status) tracker_.allocated(event, placement);
    return status;
  }

  Verdict before(Event& event) override {
    if (event.kind == Kind::free)
      return event.is_asynchronous ? frees_.in_stream_order(event) : frees_.now(event);
    if (event.nodes && !replay(event)) return Verdict::refuse;
    if (event.kind == Kind::launch) textures_.before_launch(event), before_launch(event);
    if (event.kind != Kind::copy) return Verdict::proceed;
    std::lock_guard lock(mutex_);
    return CopyCheck(tracker_, event).passes() ? Verdict::proceed : Verdict::refuse;
  }

  void after(const Event& event) override {
    if (event.kind == Kind::launch) textures_.after_launch(event);
    if (event.kind == Kind::free && textures_.is_in_use() && !event.is_graph_node &&
        !(event.is_asynchronous && is_capturing(event.stream)))
      textures_.freed(event.address, event.site);
    if (event.kind == Kind::launch && std::exchange(launch_reads_table_, false)) {
      std::lock_guard lock(mutex_);
      device().readers.add(event.stream);
    }
    if (event.kind == Kind::allocate && (event.is_graph_node || event.memory == Memory::registered))
      adopt(event);  // `place` has seen the others
  }

  void adopt(const Event& event) override {
    std::lock_guard lock(mutex_);
    tracker_.allocated(event);
  }

  void on_pool(const PoolChange& given) override {
    instrument::KeepLastError kept;
    instrument::receive_messages();  // while their pieces are as they were
    PoolChange change = given;
    change.site = instrument::with_callers(change.site);
    uint64_t address = uint64_t(change.address);
    std::lock_guard lock(mutex_);
    bool may_cut = change.what == PoolChange::add_heap ||
                   (change.what == PoolChange::add_piece && !change.needs_heap);
    bool is_new = may_cut && !tracker_.pools.holding(address);
    if (follows_pools_) tracker_.pools.apply(change, is_new ? tracker_.resolve(address) : nullptr);
  }

  bool on_texture(const TextureChange& change) override {
    if (change.what == TextureChange::destroy) return textures_.destroyed(change);
    if (change.what == TextureChange::free_array) textures_.freed(change.array, change.site);
    if (change.what == TextureChange::get_level) textures_.got_level(change);
    if (change.what == TextureChange::create) textures_.created(change, check_memory_of(change));
    return false;
  }

  bool release_memory() override {
    bool has_released = frees_.empty_quarantine();
    std::lock_guard lock(mutex_);
    return (Reservation::is_limited() && tracker_.give_up_addresses()) || has_released;
  }

  void bind(Module& module) override {
    std::lock_guard lock(mutex_);
    Device& own = device();
    if (!own.mailbox) open_mailbox(own);
    if (module.data("memcheck")["uses_heap"].number && !own.heap.arena) own.heap = make_heap();
    own.counts[&module] = instrument::allocate_state<unsigned long long>(
        (module.device_site_count() + 1) * kProblems);
    for (auto [each, counts] : own.counts) {  // earlier modules learn of the heap too
      State state{own.table.slots, own.mapped_mailbox, counts, own.heap};
      if (each == &module || own.heap.arena) each->set("__memcheck_state", &state, sizeof state);
    }
    for (const Module::Variable& variable : module.variables()) {
      void* address = variable.size ? module.address(variable.symbol) : nullptr;
      if (!address) continue;
      Allocation known;
      known.start = uint64_t(address), known.size = variable.size, known.name = variable.name;
      known.owner = Owner::variable, known.context = current_context();
      known.may_have_unknown_neighbour = module.data("memcheck")["is_lifted"].number;
      tracker_.allocations.add(known);
      own.variables.emplace(&module, known.start);
    }
    if (std::find(modules_.begin(), modules_.end(), &module) == modules_.end())
      modules_.push_back(&module);
  }

  void unbind(Module& module) override {
    textures_.unbind(module);
    std::lock_guard lock(mutex_);
    arrays_.put_in_table({}, tracker_.allocations);
    for (auto& [number, own] : devices_) {
      if (auto counts = own.counts.extract(&module)) instrument::free_state(counts.mapped());
      while (auto variable = own.variables.extract(&module))
        tracker_.allocations.erase_range(variable.mapped(), variable.mapped() + 1);
    }
    modules_.erase(std::remove(modules_.begin(), modules_.end(), &module), modules_.end());
    instrument::erase_where(plans_, [&](auto& each) { return each.second.module == &module; });
    instrument::erase_where(reported_,
                            [&](auto& each) { return module.has_site(each.first.first); });
  }

  void on_message(const instrument::Message& message) override {
    Fault fault = message.as<Fault>();
    std::lock_guard lock(mutex_);
    if (fault.problem == Problem::unchecked || fault.problem == Problem::heap_full)
      return note_gap(fault, message.site);
    auto [entry, is_first] = reported_.try_emplace({message.site, fault.problem});
    if (is_first) entry->second = {explain_fault(fault, message.site), 0};
    entry->second.count_up_to(fault.count);
  }

  void collect(bool is_reset) override {
    bool is_readable = instrument::is_cpu_device() || cudaDeviceSynchronize() == cudaSuccess;
    if (is_reset) frees_.empty_quarantine(), textures_.forget_context(current_context());
    std::lock_guard lock(mutex_);
    int number = current_context();
    if (devices_.count(number) && is_readable && !reported_.empty()) collect_counts(device());
    if (!is_reset) return;
    arrays_.put_in_table({}, tracker_.allocations);
    tracker_.report_leaks(number);
    tracker_.forget_context(number);
    if (devices_.count(number) && device().mailbox && !instrument::is_cpu_device())
      cudaHostUnregister(device().mailbox);
    devices_.erase(number);
    reported_.clear();
  }

  void finish() override {
    std::lock_guard lock(mutex_);
    tracker_.report_leaks(-1);
  }

 private:
  Device& device() {
    int number = current_context();
    return devices_.try_emplace(number, number).first->second;
  }

  // Checks that a new texture fits its allocation, and returns the start of that.
  const void* check_memory_of(const TextureChange& texture) {
    if (!texture.address) return nullptr;
    Event use;
    use.site = texture.site, use.address = texture.address, use.size = texture.size;
    std::lock_guard lock(mutex_);
    CopyCheck(tracker_, use).passes_as_texture();
    const Allocation* known = tracker_.pools.holding(uint64_t(use.address));
    if (!known) known = tracker_.resolve(uint64_t(use.address));
    return known ? reinterpret_cast<const void*>(known->start) : nullptr;
  }

  // Takes a graph's nodes in order. False if one is faulty, and cannot be skipped as an access can.
  bool replay(const Event& graph) {
    if (is_capturing(graph.stream)) return true;
    std::lock_guard lock(mutex_);
    tracker_.show_allocations_of(*graph.nodes);
    bool is_valid = true;
    for (const Event& node : *graph.nodes) {
      is_valid &= node.kind == Kind::copy ? CopyCheck(tracker_, node, graph.site).passes()
                                          : tracker_.replay(node);
      if (node.module && node.arguments) check_for_graph_memory(node, graph.site);
      check_closed_kernel(node, graph.site);
    }
    return is_valid;
  }

  // Reports a launch that is given memory which a graph has freed. The table shows a graph's memory
  // as live, so the general variant cannot tell that it is freed.
  void check_for_graph_memory(const Event& launch, unsigned graph_site) {
    if (!tracker_.has_graph_memory()) return;
    LaunchPlan& plan = plans_.try_emplace(launch.function, launch).first->second;
    for (const ResolvedPointer& pointer : plan.read_pointers(launch))
      if (const Allocation* freed = tracker_.freed_by_graph(pointer.address))
        report_given(launch, *freed, graph_site);
  }

  // Reports a kernel that we cannot see into, if it is given freed memory. CUDA does not say which
  // of its arguments are pointers, so any aligned word may be one.
  void check_closed_kernel(const Event& launch, unsigned graph_site = instrument::kNoSite) {
    if (!launch.argument_sizes || !launch.arguments) return;
    for (size_t index = 0; index < launch.argument_sizes->size(); ++index) {
      const char* argument = static_cast<const char*>(launch.arguments[index]);
      for (size_t at = 0; at + 8 <= (*launch.argument_sizes)[index]; at += 8) {
        uint64_t word;
        memcpy(&word, argument + at, sizeof word);
        const Allocation* known = word < kNullRegion ? nullptr : tracker_.allocations.holding(word);
        if (known && known->is_in_graph)
          known = tracker_.freed_by_graph(word);
        else if (known && known->is_freed)
          known = tracker_.resolve(word);  // it may be in use again
        if (known && known->is_freed) report_given(launch, *known, graph_site);
      }
    }
  }

  static void report_given(const Event& launch, const Allocation& freed, unsigned graph_site) {
    std::string message =
        launch.kernel + (" is given a pointer into " + describe(freed)) + ", which was freed";
    instrument::report(in_graph(
        finding("use-after-free", launch.site, message, freed.allocated_at, freed.freed_at),
        graph_site));
  }

  void before_launch(Event& launch) {
    bool is_captured = is_capturing(launch.stream);
    std::unique_lock lock(mutex_);
    if (!is_captured) check_closed_kernel(launch);
    auto own = devices_.find(current_context());
    if (own == devices_.end() || !own->second.mailbox) return;
    own->second.mailbox->epoch = (own->second.mailbox->epoch + 1) % (1 << 23);
    bool needs_table = true;
    if (launch.module) {
      LaunchPlan& plan = plans_.try_emplace(launch.function, launch).first->second;
      std::vector<ResolvedPointer> pointers = plan.read_pointers(launch);
      // A graph may be launched after the bounds that we would build into it have changed.
      bool may_change = is_captured && !launch.arrays;
      Event changed = launch;
      if (resolve(launch, pointers) && !may_change && kBestVariant != "general" &&
          plan.redirect(changed, pointers) &&
          // The program sized a cooperative grid by the kernel that it knows.
          (!launch.is_cooperative || (is_resident_at_once(launch) && is_resident_at_once(changed))))
        launch = changed, needs_table = plan.uses_table;
      else if (!is_captured)
        check_for_graph_memory(launch, instrument::kNoSite);
      if (options::show_variants) plan.show_variant(launch);
    }
    if (launch.arrays) arrays_.remember(launch);
    if (needs_table && launch.arrays && !is_captured && arrays_.would_change_table(launch)) {
      // Earlier kernels must not be measured against this one's arrays, and may yet ask questions.
      lock.unlock();
      cudaDeviceSynchronize();
      instrument::receive_messages();
      lock.lock();
      arrays_.put_in_table(*launch.arrays, tracker_.allocations);
    }
    if (!needs_table) return;
    if (tracker_.pools.has_changed) settle_pools(own->second, lock);
    own->second.table.update(tracker_.allocations);
    launch_reads_table_ = !tracker_.pools.is_empty() && !is_captured;
  }

  // Waits for the launches that read the table, and then lets it show the pools' changes. Earlier
  // kernels must not be measured against a pool's later pieces.
  void settle_pools(Device& own, std::unique_lock<std::recursive_mutex>& lock) {
    instrument::PendingWork readers = std::exchange(own.readers, {});
    lock.unlock();
    bool have_ended = std::move(readers).await(kLongestWaitForReaders);
    instrument::receive_messages();
    lock.lock();
    tracker_.pools.apply_deferred_frees();
    if (have_ended) return;
    follows_pools_ = false;
    tracker_.pools.dissolve_all(-1);
    instrument::mark_incomplete(
        "a pool changed while an earlier kernel ran on, so memcheck took it whole from then");
  }

  bool resolve(const Event& launch, std::vector<ResolvedPointer>& pointers) {
    bool are_all_known = true;
    for (ResolvedPointer& pointer : pointers) {
      if (!pointer.address) continue;
      if (auto* array = launch.arrays ? Arrays::passed_as(launch, pointer.passed_at) : nullptr) {
        pointer.size = array->size;
        continue;
      }
      const Allocation* known = tracker_.resolve(pointer.address);
      // Only the general variant can let an access go to the object that was really meant.
      are_all_known &= known && tracker_.allocations.is_unambiguous(*known, pointer.address);
      // The table may still hold an earlier launch's array, where a longer one now lies.
      are_all_known &= known && known->owner != Owner::array;
      if (known)
        pointer.start = pointer.address - known->start,
        pointer.size = known->is_freed ? 0 : known->size;
    }
    return are_all_known;
  }

  static Heap make_heap() {
    size_t limit = 0;
    cudaDeviceGetLimit(&limit, cudaLimitMallocHeapSize);
    uint64_t size = kArenaForEachHeapByte * limit / kHeapGranule * kHeapGranule;
    using instrument::allocate_zeroed;
    Heap heap{allocate_zeroed<char>(size), size, limit,
              allocate_zeroed<uint32_t>(size / kHeapGranule), allocate_zeroed<HeapUse>(1)};
    return heap.arena && heap.map && heap.use ? heap : Heap{};
  }

  void open_mailbox(Device& own) {
    constexpr size_t kPage = 4096, kSize = round_up(sizeof(Mailbox), kPage);
    Mailbox* mailbox = own.mailbox = new (aligned_alloc(kPage, kSize)) Mailbox{};
    if (instrument::map_to_device(mailbox, own.mapped_mailbox, kSize))
      instrument::mark_incomplete("memcheck could not map host memory");
    int number = current_context();
    instrument::start_thread([=] { answer_questions(number, mailbox); }).detach();
  }

  void answer_questions(int number, Mailbox* mailbox) {
    for (unsigned idle = 0;; ++idle) {
      for (unsigned slot = 0; slot < kQuestions; ++slot) {
        uint64_t question = mailbox->asked[slot];
        if (question == mailbox->answered[slot]) continue;
        idle = 0;
        instrument::InContext inside(number);
        instrument::OutsideCapture outside;
        std::lock_guard lock(mutex_);
        tracker_.resolve_all(question % (1ull << 40) << kQuestionBits, 1 << kQuestionBits);
        if (devices_.count(number)) device().table.update(tracker_.allocations);
        std::atomic_thread_fence(std::memory_order_release);
        mailbox->answered[slot] = question;
      }
      if (idle < 100) continue;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (idle % 1024) continue;
      std::lock_guard lock(mutex_);
      if (!devices_.count(number) || devices_.at(number).mailbox != mailbox) return;
    }
  }

  instrument::Finding explain_fault(const Fault& fault, unsigned site) {
    if (fault.problem == Problem::dead_object) return textures_.explain(fault, site);
    auto holds_site = [&](Module* each) { return each->has_site(site); };
    Module* module = *std::find_if(modules_.begin(), modules_.end(), holds_site);
    bool is_measured = fault.problem != Problem::stray;
    const Allocation* known = is_measured
                                  ? tracker_.measured(fault.address - fault.offset, fault.size)
                                  : tracker_.allocations.holding_or_near(fault.address);
    if (!known && !is_measured) known = tracker_.allocations.surrounding(fault.address);
    std::optional<Allocation> array;
    if (is_measured && module->session())
      array =
          arrays_.find(fault.address - fault.offset, fault.size, instrument::locate(site).kernel);
    if (array) known = &*array;
    return explain(fault, site, module->data("memcheck")["objects"], known,
                   tracker_.pools.holding(fault.address));
  }

  static void note_gap(const Fault& fault, unsigned site) {
    instrument::Location where = instrument::locate(site);
    instrument::mark_incomplete(
        where.place() +
        (fault.problem == Problem::heap_full
             ? ": malloc gave null because memcheck's heap is full; raise cudaLimitMallocHeapSize"
             : ": memcheck could not find the object of an access, which went ahead unchecked"));
  }

  void collect_counts(Device& own) {
    for (auto [module, on_device] : own.counts) {
      std::vector<uint64_t> counts(module->device_site_count() * kProblems);
      if (counts.empty() || !on_device) continue;
      instrument::copy_state(counts.data(), on_device, counts.size() * sizeof(uint64_t));
      for (auto& [key, reported] : reported_) {
        uint64_t slot =
            uint64_t(key.first - module->first_device_site()) * kProblems + unsigned(key.second);
        if (slot < counts.size()) reported.count_up_to(counts[slot]);
      }
    }
  }

  std::recursive_mutex mutex_;
  Tracker tracker_;
  Frees frees_{tracker_, mutex_, [this]() -> DeviceTable& { return device().table; }};
  Placer placer_;
  bool follows_pools_ = true;
  static inline thread_local bool launch_reads_table_ = false;
  Arrays arrays_;
  Textures textures_;
  std::map<int, Device> devices_;
  std::map<const void*, LaunchPlan> plans_;
  std::vector<Module*> modules_;
  std::map<std::pair<unsigned, Problem>, instrument::CountedFinding> reported_;
};

// Registers the tool before the program's own constructors, which may allocate.
__attribute__((constructor(102))) void start() { instrument::observe(new Memcheck); }

}  // namespace
}  // namespace memcheck

extern "C" void instrument_memcheck_pool_allocate(const void* piece, size_t size) {
  instrument::announce({instrument::PoolChange::add_piece, piece, size});
}

extern "C" void instrument_memcheck_pool_free(const void* piece) {
  instrument::announce({instrument::PoolChange::remove_piece, piece});
}
