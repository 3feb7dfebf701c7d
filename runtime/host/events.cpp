// Passes the program's CUDA calls to hooks and observers.
#include "runtime.h"

namespace instrument {
namespace runtime {
namespace {

thread_local const CallSite* current_call = nullptr;
thread_local Forward next_function;
thread_local Tenant* tenant_now = nullptr;

// Replaced and never changed, since a library may bring a tool while other threads call CUDA.
std::atomic<const std::vector<Observer*>*>& observer_list() {
  static std::atomic<const std::vector<Observer*>*> instance{new std::vector<Observer*>};
  return instance;
}

void run_hooks(const CallSite* call, const Event& event, bool is_after) {
  if (!call) return;
  for (const CallSite::Entry& entry : *call)
    if (entry.hook && entry.kind == unsigned(event.kind) && entry.is_after == is_after)
      entry.hook(call->unit->host_base + entry.index, event);
}

}  // namespace

extern "C" const CallSite* __instrument_enter(const CallSite* call) {
  note_cuda_call(false);
  return std::exchange(current_call, call);
}

extern "C" void __instrument_forward_to(void* function, int is_per_thread) {
  next_function = {function, is_per_thread != 0};
}

Forward forward() { return next_function; }

const std::vector<Observer*>& observers(const Tenant* tenant) {
  return tenant ? tenant->observers : *observer_list();
}

extern "C" const std::vector<Observer*>* __instrument_observers() { return &observers(); }

Tenant* current_tenant() { return tenant_now; }
AsTenant::AsTenant(Tenant* tenant) : outer_(std::exchange(tenant_now, tenant)) {}
AsTenant::~AsTenant() { tenant_now = outer_; }

unsigned current_site(Kind kind) {
  if (!current_call) return kNoSite;
  const CallSite::Entry* best = current_call->begin();
  for (const CallSite::Entry& entry : *current_call)
    if (entry.kind == unsigned(kind)) best = &entry;
  return current_call->unit->host_base + best->index;
}

Event make_event(Kind kind, Forward real, cudaStream_t stream, bool is_async) {
  Event event;
  event.kind = kind;
  event.site = current_site(kind);
  event.stream = real.resolve(stream);
  event.is_asynchronous = is_async;
  return event;
}

cudaError_t dispatch(Event& event, const std::function<cudaError_t()>& call) {
  using Verdict = Observer::Verdict;
  note_cuda_call(false);
  run_hooks(current_call, event, false);
  Verdict verdict = Verdict::proceed;
  for (Observer* observer : observers(tenant_now)) {
    verdict = std::max(verdict, observer->before(event));
    if (verdict == Verdict::refuse) return cudaErrorInvalidValue;
  }
  if (cudaError_t status = verdict == Verdict::done ? cudaSuccess : call()) {
    for (Observer* observer : observers(tenant_now)) observer->failed(event);
    return status;
  }
  note_cuda_call(true);
  note_cuda_use();
  for (Observer* observer : observers(tenant_now)) observer->after(event);
  run_hooks(current_call, event, true);
  return cudaSuccess;
}

}  // namespace runtime

unsigned calling_site() { return runtime::current_site(); }

bool& Outermost::inside() {
  static thread_local bool flag = false;
  return flag;
}

void observe(Observer* observer) {
  auto* longer = new std::vector<Observer*>(runtime::observers());
  longer->push_back(observer);
  runtime::observer_list() = longer;
}

}  // namespace instrument
