// memcheck on the host: sets devices up, resolves each launch, and turns faults into findings.
#include <signal.h>

#include <memory>
#include <mutex>
#include <thread>

#include "arrays.h"
#include "launch_plan.h"
#include "tracker.h"

namespace memcheck {
namespace {

using instrument::Kind;
using instrument::Module;

constexpr uint64_t kQuarantineBytes = uint64_t(options::quarantine_mb) << 20;
constexpr unsigned kProblems = unsigned(Problem::count);
// Blocks are rounded up to a power of two, and the rest of the arena is the heap's quarantine.
constexpr uint64_t kArenaForEachHeapByte = 3;

struct Device {
  explicit Device(int number) : table(number) {}
  DeviceTable table;
  Mailbox* mailbox = nullptr;
  Mailbox* mapped_mailbox = nullptr;
  Heap heap{};
  std::map<Module*, unsigned long long*> counts;
  std::multimap<Module*, uint64_t> variables;
};

// What has been reported for one site and problem.
struct Reported {
  instrument::Finding finding;
  uint64_t count;
};

class Memcheck final : public instrument::Observer {
 public:
  size_t padding(const Event& event) override {
    std::lock_guard lock(mutex_);
    return tracker_.padding(event);
  }

  Verdict before(Event& event) override {
    if (event.kind == Kind::free) return before_free(event);
    if (event.kind == Kind::launch) before_launch(event);
    return event.kind != Kind::copy || is_valid_copy(event) ? Verdict::proceed : Verdict::refuse;
  }

  void after(const Event& event) override {
    if (event.kind != Kind::allocate) return;
    std::lock_guard lock(mutex_);
    tracker_.allocated(event);
  }

  bool release_memory() override {
    Tracker::Releases releases;
    {
      std::lock_guard lock(mutex_);
      tracker_.shrink_quarantine(0, releases);
    }
    for (auto& release : releases) release();
    return !releases.empty();
  }

  void bind(Module& module) override {
    std::lock_guard lock(mutex_);
    Device& own = device();
    if (!own.mailbox) open_mailbox(own);
    if (module.data("memcheck")["uses_heap"].number && !own.heap.arena) own.heap = make_heap();
    size_t size = (module.device_site_count() + 1) * kProblems * sizeof(uint64_t);
    own.counts[&module] = static_cast<unsigned long long*>(allocate_state(size));
    for (auto [each, counts] : own.counts) {  // earlier modules learn of the heap too
      State state{own.table.slots, own.mapped_mailbox, counts, own.heap};
      if (each == &module || own.heap.arena) each->set("__memcheck_state", &state, sizeof state);
    }
    for (const Module::Variable& variable : module.variables()) {
      void* address = variable.size ? module.address(variable.symbol) : nullptr;
      if (!address) continue;
      Allocation known;
      known.base = uint64_t(address), known.size = variable.size, known.name = variable.name;
      known.owner = Owner::variable, known.device = current_device();
      tracker_.allocations.add(known);
      own.variables.emplace(&module, known.base);
    }
    if (std::find(modules_.begin(), modules_.end(), &module) == modules_.end())
      modules_.push_back(&module);
  }

  void unbind(Module& module) override {
    std::lock_guard lock(mutex_);
    arrays_.put_in_table({}, tracker_.allocations);
    for (auto& [number, own] : devices_) {
      if (auto counts = own.counts.extract(&module)) free_state(counts.mapped());
      while (auto variable = own.variables.extract(&module))
        tracker_.allocations.erase_range(variable.mapped(), variable.mapped() + 1);
    }
    modules_.erase(std::remove(modules_.begin(), modules_.end(), &module), modules_.end());
    for (auto at = plans_.begin(); at != plans_.end();)
      at = at->second.module == &module ? plans_.erase(at) : std::next(at);
    for (auto at = reported_.begin(); at != reported_.end();)
      at = module.has_site(at->first.first) ? reported_.erase(at) : std::next(at);
  }

  void on_message(const instrument::Message& message) override {
    if (message.type != kFaultMessage) return;
    Fault fault = message.as<Fault>();
    std::lock_guard lock(mutex_);
    if (fault.problem == Problem::unchecked || fault.problem == Problem::heap_full)
      return note_gap(fault, message.site);
    auto [entry, is_first] = reported_.try_emplace({message.site, fault.problem});
    if (is_first) entry->second = {explain_fault(fault, message.site), 0};
    raise_count(entry->second, fault.count);
  }

  void collect(bool is_reset) override {
    bool is_readable = instrument::is_cpu_device() || cudaDeviceSynchronize() == cudaSuccess;
    std::lock_guard lock(mutex_);
    int number = current_device();
    if (devices_.count(number) && is_readable && !reported_.empty()) collect_counts(device());
    if (!is_reset) return;
    arrays_.put_in_table({}, tracker_.allocations);
    tracker_.report_leaks(number);
    tracker_.forget_device(number);
    if (devices_.count(number) && device().mailbox && !instrument::is_cpu_device())
      cudaHostUnregister(device().mailbox);
    devices_.erase(number);
    reported_.clear();
  }

  void finish() override {
    std::lock_guard lock(mutex_);
    tracker_.report_leaks(-1);
  }

  void piece_allocated(const void* address, size_t size) {
    std::lock_guard lock(mutex_);
    tracker_.piece_allocated(uint64_t(address), size, instrument::calling_site());
  }

  void piece_freed(const void* address) {
    // As with cudaFree, kernels that are still running may use it.
    cudaDeviceSynchronize();
    instrument::receive_messages();
    std::lock_guard lock(mutex_);
    tracker_.piece_freed(uint64_t(address), instrument::calling_site());
  }

 private:
  Device& device() {
    int number = current_device();
    return devices_.try_emplace(number, number).first->second;
  }

  Verdict before_free(const Event& event) {
    // What the real call does too; and faults must be explained while their object is live.
    cudaError_t status = event.is_asynchronous ? cudaSuccess : cudaDeviceSynchronize();
    instrument::receive_messages();
    Tracker::Releases releases;
    bool is_kept;
    {
      std::lock_guard lock(mutex_);
      if (status == cudaSuccess && tracker_.check_free(event) == Verdict::refuse)
        return Verdict::refuse;
      if (status) {  // the real call will fail likewise; the allocation is no leak
        Allocation* known = tracker_.allocations.starting_at(uint64_t(event.address));
        if (known) tracker_.allocations.erase_range(known->base, known->end());
        return Verdict::proceed;
      }
      is_kept = tracker_.freed(event, kQuarantineBytes, device().table, releases);
    }
    for (auto& release : releases) release();
    return is_kept ? Verdict::done : Verdict::proceed;
  }

  bool is_valid_copy(const Event& event) {
    if (!event.size || !event.rows || !event.slices) return true;
    auto extent = [&](size_t pitch, size_t slice_pitch) {
      return (event.slices - 1) * slice_pitch + (event.rows - 1) * pitch + event.size;
    };
    bool to_device =
        event.direction == cudaMemcpyHostToDevice || event.direction == cudaMemcpyDeviceToDevice;
    bool from_device =
        event.direction == cudaMemcpyDeviceToHost || event.direction == cudaMemcpyDeviceToDevice;
    std::lock_guard lock(mutex_);
    uint64_t written = extent(event.pitch, event.slice_pitch);
    if (event.is_memset) return tracker_.check_range(event, "memset", event.address, written, true);
    uint64_t read = extent(event.source_pitch, event.source_slice_pitch);
    return tracker_.check_range(event, "copy's write", event.address, written, to_device) &&
           tracker_.check_range(event, "copy's read", event.source, read, from_device);
  }

  void before_launch(Event& launch) {
    bool is_captured = launch.module && is_capturing(launch.stream);
    std::unique_lock lock(mutex_);
    auto own = devices_.find(current_device());
    if (own == devices_.end() || !own->second.mailbox) return;
    own->second.mailbox->epoch = (own->second.mailbox->epoch + 1) % (1 << 23);
    if (!launch.function) tracker_.before_graph_launch();
    bool needs_table = true;
    if (launch.module) {
      LaunchPlan& plan = plans_.try_emplace(launch.function, launch).first->second;
      std::vector<ResolvedPointer> pointers = plan.read_pointers(launch);
      // A graph may be launched after the bounds that we would build into it have changed.
      bool may_change = is_captured && !launch.arrays;
      if (resolve(launch, pointers) && !may_change && kBestVariant != "general" &&
          plan.redirect(launch, pointers))
        needs_table = plan.uses_table;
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
    if (needs_table) own->second.table.update(tracker_.allocations);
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
      // The table may still hold an earlier launch's array, where a longer one now lies.
      are_all_known &= known && known->owner != Owner::array;
      if (known)
        pointer.start = pointer.address - known->base,
        pointer.size = known->is_freed ? 0 : known->size;
    }
    return are_all_known;
  }

  static Heap make_heap() {
    size_t limit = 0;
    cudaDeviceGetLimit(&limit, cudaLimitMallocHeapSize);
    uint64_t size = kArenaForEachHeapByte * limit / kHeapGranule * kHeapGranule;
    auto allocate = instrument::allocate_on_device;
    Heap heap{static_cast<char*>(allocate(size, 0)), size, limit,
              static_cast<uint32_t*>(allocate(size / kHeapGranule * sizeof(uint32_t), 0)),
              static_cast<HeapUse*>(allocate(sizeof(HeapUse), 0))};
    return heap.arena && heap.map && heap.use ? heap : Heap{};
  }

  void open_mailbox(Device& own) {
    constexpr size_t kPage = 4096, kSize = (sizeof(Mailbox) + kPage - 1) / kPage * kPage;
    own.mapped_mailbox = own.mailbox = new (aligned_alloc(kPage, kSize)) Mailbox{};
    if (!instrument::is_cpu_device() &&
        (cudaHostRegister(own.mailbox, kSize, cudaHostRegisterMapped) ||
         cudaHostGetDevicePointer(reinterpret_cast<void**>(&own.mapped_mailbox), own.mailbox, 0)))
      instrument::mark_incomplete("memcheck could not map host memory");
    sigset_t all, before;  // the program's signals are for its own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(&Memcheck::answer_questions, this, current_device(), own.mailbox).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void answer_questions(int number, Mailbox* mailbox) {
    for (unsigned idle = 0;; ++idle) {
      for (unsigned slot = 0; slot < kQuestions; ++slot) {
        uint64_t question = mailbox->asked[slot];
        if (question == mailbox->answered[slot]) continue;
        idle = 0;
        cudaSetDevice(number);
        std::lock_guard lock(mutex_);
        tracker_.resolve(question % (1ull << 40) << kQuestionBits);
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
    auto holds_site = [&](Module* each) { return each->has_site(site); };
    Module* module = *std::find_if(modules_.begin(), modules_.end(), holds_site);
    bool is_measured = fault.problem != Problem::stray;
    const Allocation* known = is_measured
                                  ? tracker_.allocations.starting_at(fault.address - fault.offset)
                                  : tracker_.allocations.claiming(fault.address);
    std::optional<Allocation> array;
    if (is_measured && module->tenant())
      array =
          arrays_.find(fault.address - fault.offset, fault.size, instrument::locate(site).kernel);
    if (array) known = &*array;
    return explain(fault, site, module->data("memcheck")["objects"], known);
  }

  static void note_gap(const Fault& fault, unsigned site) {
    instrument::Location where = instrument::locate(site);
    instrument::mark_incomplete(
        where.file + ":" + std::to_string(where.line) +
        (fault.problem == Problem::heap_full
             ? ": malloc gave null because memcheck's heap is full; raise cudaLimitMallocHeapSize"
             : ": memcheck could not find the object of an access, which went ahead unchecked"));
  }

  static void raise_count(Reported& reported, uint64_t count) {
    if (count <= reported.count) return;
    reported.finding.count = count - std::exchange(reported.count, count);
    instrument::report(reported.finding);
  }

  void collect_counts(Device& own) {
    for (auto [module, on_device] : own.counts) {
      std::vector<uint64_t> counts(module->device_site_count() * kProblems);
      if (counts.empty() || !on_device) continue;
      copy_state(counts.data(), on_device, counts.size() * sizeof(uint64_t));
      for (auto& [key, reported] : reported_) {
        uint64_t slot =
            uint64_t(key.first - module->first_device_site()) * kProblems + unsigned(key.second);
        if (slot < counts.size()) raise_count(reported, counts[slot]);
      }
    }
  }

  std::recursive_mutex mutex_;
  Tracker tracker_;
  Arrays arrays_;
  std::map<int, Device> devices_;
  std::map<const void*, LaunchPlan> plans_;
  std::vector<Module*> modules_;
  std::map<std::pair<unsigned, Problem>, Reported> reported_;
};

Memcheck* const checker = [] {
  auto* made = new Memcheck;
  instrument::observe(made);
  return made;
}();

}  // namespace
}  // namespace memcheck

extern "C" void instrument_memcheck_pool_allocate(const void* piece, size_t size) {
  memcheck::checker->piece_allocated(piece, size);
}

extern "C" void instrument_memcheck_pool_free(const void* piece) {
  memcheck::checker->piece_freed(piece);
}
