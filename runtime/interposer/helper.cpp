// Asks the helper process, which is instrument/interposer/helper.py. Each request has a connection
// of its own, so threads and forks share nothing.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "preload.h"

namespace instrument::preload {
namespace {

constexpr int kQuietMilliseconds = 2000;

sockaddr_un address = {AF_UNIX, {}};  // an abstract one

// Read at the start, since a program may change its environment.
__attribute__((constructor)) void read_address() {
  if (const char* name = getenv("INSTRUMENT_HELPER"))
    strncpy(address.sun_path + 1, name, sizeof address.sun_path - 2);
}

bool send_all(int to, const void* data, size_t size) {
  for (auto* next = static_cast<const char*>(data); size;) {
    ssize_t sent = send(to, next, size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) next += sent, size -= sent;
  }
  return true;
}

bool send_part(int to, const char* data, uint64_t size) {
  return send_all(to, &size, sizeof size) && send_all(to, data, size);
}

bool connect_to_helper(int own) {
  if (!address.sun_path[1]) read_address();  // another library's constructor may come first
  socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
  return !TEMP_FAILURE_RETRY(connect(own, reinterpret_cast<sockaddr*>(&address), size));
}

}  // namespace

Bytes ask_helper(const char* line, const Image* image, const char* doing) {
  int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool is_sent = connect_to_helper(own) && send_part(own, line, strlen(line));
  for (size_t at = 0; is_sent && image && at < image->part_count; ++at)
    is_sent = send_part(own, image->parts[at].data, image->parts[at].size);
  Bytes answer{};
  if (is_sent && send_part(own, "", 0)) {
    pollfd waiting{own, POLLIN, 0};
    if (doing && !TEMP_FAILURE_RETRY(poll(&waiting, 1, kQuietMilliseconds)))
      dprintf(STDERR_FILENO, "instrument: %s...\n", doing);
    if (!read_all(own, answer)) answer.size = 0;
  }
  close(own);
  return answer;
}

}  // namespace instrument::preload
