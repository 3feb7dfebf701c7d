// Identifies this process, and the other processes that belong to the same run.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "runtime.h"

namespace instrument::runtime {
namespace {

constexpr size_t kMaxCommandBytes = 1000;
constexpr int kMaxAncestors = 64;
constexpr int kFieldsFromParentToStartTime = 18;  // in /proc/PID/stat
constexpr std::string_view kLaunchers[] = {"mpirun", "mpiexec", "orterun", "prterun", "hydra_pmi"};
constexpr std::pair<const char*, const char*> kRankVariables[] = {
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

std::string read_until(char end, const std::string& path) {
  std::string text;
  std::getline(std::ifstream(path), text, end);
  return text;
}

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

std::string command_line() {
  std::string words = read_until('\n', "/proc/self/cmdline").substr(0, kMaxCommandBytes);
  std::replace(words.begin(), words.end(), '\0', ' ');
  return words.erase(words.find_last_not_of(' ') + 1);
}

// Names the outermost ancestor whose program's name starts with `prefix`; "" if there is none.
std::string ancestor(std::string_view prefix) {
  std::string found, pid = std::to_string(getppid());
  for (int depth = 0; depth < kMaxAncestors; ++depth) {
    std::string status = read_until('\0', "/proc/" + pid + "/stat"), state, parent, start_time;
    size_t name = status.find('('), name_end = status.rfind(')');
    if (name == status.npos || name_end == status.npos) break;
    std::istringstream fields(status.substr(name_end + 1));
    fields >> state >> parent;
    for (int field = 0; field < kFieldsFromParentToStartTime; ++field) fields >> start_time;
    if (status.compare(name + 1, prefix.size(), prefix) == 0)
      found = host_name() + ":" + pid + ":" + start_time;
    pid = parent;
  }
  return found;
}

// Returns a name that is the same for all the processes that one `ctest`, `mpirun` or `srun`
// starts; "" if none did.
std::string find_job() {
  if (std::string ctest = ancestor("ctest"); !ctest.empty()) return ctest;
  if (getenv("OMPI_COMM_WORLD_SIZE") && getenv("PMIX_NAMESPACE")) return variable("PMIX_NAMESPACE");
  for (std::string_view launcher : kLaunchers)
    if (std::string found = ancestor(launcher); !found.empty()) return found;
  // A step of one task may be an interactive shell, whose commands are separate runs.
  if (atoi(variable("SLURM_STEP_NUM_TASKS").c_str()) < 2) return "";
  return variable("SLURM_JOB_ID") + "." + variable("SLURM_STEP_ID");
}

const std::string& job() {
  static const std::string* instance = new std::string(find_job());
  return *instance;
}

bool belongs_to_this_run(const std::string& path) {
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  bool is_running = file >= 0 && flock(file, LOCK_EX | LOCK_NB);
  if (file >= 0) close(file);
  std::optional<Json> header = Json::parse(read_until('\n', path));
  return is_running || (header && !job().empty() && (*header)["job"].text == job());
}

}  // namespace

void describe_process(JsonObject& header, bool is_guest) {
  struct stat program = {};
  if (!is_guest) stat("/proc/self/exe", &program);  // Python's age says nothing of its kernels'
  header.add("host", host_name()).add("command", command_line()).add("built", program.st_mtime);
  header.add("job", job()).add("run", variable("INSTRUMENT_RUN"));
  for (auto [rank, ranks] : kRankVariables) {
    if (!getenv(rank) || !getenv(ranks)) continue;
    header.add("rank", atoi(getenv(rank))).add("ranks", atoi(getenv(ranks)));
    return;
  }
  // torchrun's ranks on other machines have reports of their own.
  if (!getenv("TORCHELASTIC_RUN_ID") || !getenv("RANK")) return;
  header.add("rank", atoi(getenv("RANK")));
  if (variable("WORLD_SIZE") == variable("LOCAL_WORLD_SIZE"))
    header.add("ranks", atoi(variable("WORLD_SIZE").c_str()));
}

void remove_earlier_run(const std::string& folder) {
  std::vector<std::string> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    std::filesystem::path path = entry.path();
    if (path.filename().string().find(".instrument.") == std::string::npos) continue;
    if (path.extension() == ".jsonl" && belongs_to_this_run(path)) return;
    files.push_back(path);
  }
  for (const std::string& file : files) unlink(file.c_str());
}

}  // namespace instrument::runtime
