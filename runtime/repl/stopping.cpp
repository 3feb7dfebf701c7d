// Ends a step that crashes, exits or is interrupted, and keeps the process where that is safe.
#include <cxxabi.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <cstdio>

#include "driver.h"

namespace instrument::repl {
namespace {

constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
constexpr size_t kSignalStackBytes = 1 << 18;
constexpr int kSignalled = 128;

struct Code {
  uintptr_t start, end;
  bool holds(uintptr_t address) const { return start <= address && address < end; }
};

std::vector<Code> code_of_steps;
struct sigaction earlier_actions[NSIG];
pthread_t main_thread = pthread_self();
sigjmp_buf way_out;
volatile sig_atomic_t is_running, is_interrupted, stopping_signal;
Outcome outcome;

bool is_in_step() { return is_running && pthread_equal(pthread_self(), main_thread); }

// Returns whether the step can be left here. Inside a CUDA call or a hook, the runtime and the
// tools hold locks, and kernels may be running.
bool may_leave() { return is_in_step() && calling_site() == kNoSite && Outermost(); }

[[noreturn]] void leave_for(int signal) {
  stopping_signal = signal;
  siglongjmp(way_out, 1);
}

void on_fault(int signal, siginfo_t*, void*) {
  if (may_leave()) leave_for(signal);
  sigaction(signal, &earlier_actions[signal], nullptr);  // the runtime's, which saves the results
  raise(signal);
}

// Stops the step. The interpreter repeats the signal until one finds the thread outside any
// library, or waiting.
void on_interrupt(int, siginfo_t*, void* context) {
  is_interrupted = true;
  if (!may_leave()) return;
  const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  auto is_here = [&](const Code& code) { return code.holds(registers[REG_RIP]); };
  bool was_waiting = registers[REG_RAX] == -EINTR;
  if (was_waiting || std::any_of(code_of_steps.begin(), code_of_steps.end(), is_here))
    leave_for(SIGINT);
}

// Installs our handlers: after the runtime has installed its handlers, and before the CPU device,
// which hands faults on.
void catch_signals() {
  stack_t stack{new char[kSignalStackBytes], 0, kSignalStackBytes};
  sigaltstack(&stack, nullptr);
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  action.sa_sigaction = on_fault;
  for (int signal : kFaults) sigaction(signal, &action, &earlier_actions[signal]);
  action.sa_sigaction = on_interrupt;
  sigaction(SIGURG, &action, nullptr);  // what the interpreter makes of Ctrl-C
}

int note_code_around(dl_phdr_info* file, size_t, void* address) {
  for (int index = 0; index < file->dlpi_phnum; ++index) {
    const ElfW(Phdr) & segment = file->dlpi_phdr[index];
    uintptr_t start = file->dlpi_addr + segment.p_vaddr;
    Code code{start, start + segment.p_memsz};
    if (segment.p_type == PT_LOAD && code.holds(reinterpret_cast<uintptr_t>(address)))
      code_of_steps.push_back(code);
  }
  return 0;
}

Outcome describe_exception(const char* what) {
  const char* symbol = abi::__cxa_current_exception_type()->name();
  std::string cause = "threw " + demangle_or(symbol, symbol);
  return {what ? cause + ": " + what : cause, kSignalled + SIGABRT};
}

}  // namespace

Outcome run_step(void (*entry)()) {
  if (code_of_steps.empty()) catch_signals();
  dl_iterate_phdr(note_code_around, reinterpret_cast<void*>(entry));
  outcome = {};
  is_interrupted = stopping_signal = 0;
  if (!sigsetjmp(way_out, true)) {
    try {
      is_running = true;
      entry();
    } catch (const std::exception& error) {
      outcome = describe_exception(error.what());
    } catch (...) {
      outcome = describe_exception(nullptr);
    }
  }
  is_running = false;
  __instrument_enter(nullptr);
  if (int signal = stopping_signal) {
    clearerr(stdout);  // a write may have been cut short
    std::string crash = std::string("crashed on the host: ") + strsignal(signal);
    return {signal == SIGINT ? "was interrupted" : crash, kSignalled + signal};
  }
  return outcome;
}

void stop_step(const std::string& cause, int status) {
  outcome.cause = cause, outcome.status = status;
  if (is_in_step()) siglongjmp(way_out, 1);
  outcome.is_exit ? exit(status) : abort();
}

void stop_if_interrupted() {
  if (is_interrupted && is_in_step()) leave_for(SIGINT);
}

extern "C" void __instrument_repl_poll() {
  if (is_interrupted && may_leave()) leave_for(SIGINT);
}

// Steps are linked so that they call these in place of the C library's.
extern "C" {

void __wrap_exit(int status) {
  outcome.is_exit = true;
  stop_step("called exit(" + std::to_string(status) + ")", status & 255);
}

void __wrap_abort() { stop_step("called abort()", kSignalled + SIGABRT); }

void __wrap___assert_fail(const char* test, const char* file, unsigned line, const char*) {
  std::string cause =
      "failed an assertion at " + (file + (":" + std::to_string(line))) + ": " + test;
  if (!is_in_step()) fprintf(stderr, "a thread %s\n", cause.c_str());
  stop_step(cause, kSignalled + SIGABRT);
}

}  // extern "C"
}  // namespace instrument::repl
