// Holds a session: loads each step's library and runs it. instrument/repl/server.py is the other
// half. Its stdin is a socket, with a line of words for each request and of JSON for each reply.
#include "driver.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <sstream>

namespace instrument::repl {
namespace {

JsonObject error_reply(std::string_view words) { return JsonObject().add("error", words); }

std::string describe(cudaError_t error) { return error ? cudaGetErrorString(error) : ""; }

void* load(const std::string& library) { return dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL); }

JsonObject join_tools(const std::string& library) {
  size_t known = __instrument_observers()->size();
  if (!load(library)) return error_reply(dlerror());
  introduce_observers(known);
  return {};
}

JsonObject find_device_variable(const std::string& host_shadow) {
  OutsideCapture outside;
  void* address = nullptr;
  cudaError_t status = cudaGetSymbolAddress(&address, dlsym(RTLD_DEFAULT, host_shadow.c_str()));
  return status ? error_reply(describe(status)) : JsonObject().add("address", uintptr_t(address));
}

JsonObject wait_for_device() {
  if (is_capturing()) return {};  // waiting would spoil the capture
  int devices = 0;
  cudaError_t last = cudaPeekAtLastError();
  cudaError_t failure = cudaGetDeviceCount(&devices) ? cudaSuccess : cudaDeviceSynchronize();
  __instrument_flush();
  if (failure && __instrument_cpu_recover) __instrument_cpu_recover();
  return JsonObject().add("kernel_failure", describe(failure)).add("last_error", describe(last));
}

JsonObject run(const std::string& library, bool keeps_last_error) {
  void* handle = load(library);
  if (!handle) return error_reply(dlerror());
  restore_kernel_attributes();
  if (!keeps_last_error) cudaGetLastError();  // it was shown after the step that made it
  Outcome outcome = run_step(reinterpret_cast<void (*)()>(dlsym(handle, "__instrument_repl_run")));
  fflush(nullptr);
  JsonObject reply = wait_for_device();
  __instrument_unfold_findings();
  reply.add("cause", outcome.cause)
      .add("status", outcome.status)
      .add("is_exit", int(outcome.is_exit));
  return reply.add("value", take_value()).add("launched", JsonArray::of(take_launched_libraries()));
}

// Ends the process when the socket closes. A step that never ends must not outlive the interpreter.
void end_with_interpreter(int socket) {
  start_thread([socket] {
    pollfd watched{socket, 0, 0};
    while (poll(&watched, 1, -1) < 1) continue;
    _exit(1);
  }).detach();
}

bool read_line(int socket, std::string& line) {
  line.clear();
  for (char next = 0; next != '\n';) {
    ssize_t size = read(socket, &next, 1);
    if (size > 0) line += next;
    if (size == 0 || (size < 0 && errno != EINTR)) return false;
  }
  return true;
}

void serve(const std::string& folder) {
  setsid();  // Ctrl-C reaches us only through the interpreter
  int socket = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  end_with_interpreter(socket);
  start_watching();
  for (std::string line; read_line(socket, line);) {
    std::string request, name;
    bool keeps_last_error = false;
    std::istringstream(line) >> request >> name >> keeps_last_error;
    JsonObject reply = request == "run"    ? run(folder + "/" + name, keeps_last_error)
                       : request == "join" ? join_tools(folder + "/" + name)
                                           : find_device_variable(name);
    fflush(nullptr);
    write_all(socket, reply.text() + "\n");
  }
}

}  // namespace
}  // namespace instrument::repl

int main(int count, char** arguments) {
  if (count != 2) return 2;
  instrument::repl::serve(arguments[1]);
}
