// A file that the runtime or a tool writes inside someone else's process.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>
#include <utility>

namespace instrument {

// A file's descriptor, which is opened again if the program takes it away. A program may close
// descriptors that it did not open, and get their numbers for its own files. So ask for the
// descriptor before each use.
class OwnFile {
 public:
  // Takes over a descriptor, which may be -1 after a failed `open`.
  void adopt(int descriptor, std::string path) {
    path_ = std::move(path);
    if ((descriptor_ = descriptor) < 0) return;
    fstat(descriptor, &identity_);
    // Out of the way of the low numbers, which the program will be given next.
    if (int high = fcntl(descriptor, F_DUPFD_CLOEXEC, kLeastNumber); high >= 0)
      ::close(std::exchange(descriptor_, high));
  }

  bool is_open() const { return descriptor_ >= 0; }

  // Returns the descriptor, at the file's end if it had to be opened again; -1 if that failed.
  int descriptor() {
    if (is_open() && !is_ours()) {
      adopt(open(path_.c_str(), O_WRONLY | O_CLOEXEC), path_);
      if (is_open()) lseek(descriptor_, 0, SEEK_END);
    }
    return descriptor_;
  }

  void close() {
    if (is_ours()) ::close(descriptor_);
    descriptor_ = -1;
  }

 private:
  static constexpr int kLeastNumber = 512;

  bool is_ours() const {
    struct stat now;
    return is_open() && !fstat(descriptor_, &now) && now.st_dev == identity_.st_dev &&
           now.st_ino == identity_.st_ino;
  }

  int descriptor_ = -1;
  std::string path_;
  struct stat identity_ = {};
};

}  // namespace instrument
