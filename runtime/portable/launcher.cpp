// The host runtime for targets other than CUDA. It takes the place of host/devices.cpp, and uses
// the same code as CUDA programs do for findings and the results file.
#include <instrument/buffer_layout.h>
#include <instrument/launcher.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "../host/runtime.h"

using namespace instrument;
using namespace instrument::runtime;

struct instrument_module {
  std::string table, results;
  Unit unit;
  uint64_t header[buffer::kHeaderWords];
  std::vector<uint64_t> counters;  // collected, and not yet stored
  std::map<uint64_t, uint64_t> indexed;
  bool has_counted;
};

namespace {

constexpr const char* kSizeSetting = "INSTRUMENT_BUFFER_MB";
constexpr double kDefaultMegabytes = 128, kMostMegabytes = 1 << 20;
// What a crash can lose. A driver may have taken the fatal signals before we could.
constexpr std::chrono::milliseconds kStoreInterval{100};
constexpr unsigned kMostArguments = 256, kTalliesPerSite = 4, kWordsPerLine = 16;

struct State {
  std::recursive_mutex mutex;
  std::vector<instrument_module*> modules;
  std::vector<void (*)(int)> before_end;
  std::shared_ptr<Session> guest;
  std::chrono::steady_clock::time_point next_store;
};

State*& state_pointer() {
  static State* instance = new State;
  return instance;
}
State& state() { return *state_pointer(); }

uint64_t message_words() {
  const char* setting = getenv(kSizeSetting);
  char* end = nullptr;
  double megabytes = setting ? strtod(setting, &end) : kDefaultMegabytes;
  if ((end && *end) || !(megabytes > 0 && megabytes <= kMostMegabytes)) {
    print(std::string("instrument: error: ") + kSizeSetting + " must be a positive number\n");
    _Exit(2);
  }
  return megabytes * (1 << 20) / sizeof(uint64_t);
}

void lay_out(instrument_module& module) {
  using namespace buffer;
  const LoadedModule& loaded = *module.unit.module;
  uint64_t* header = module.header;
  uint64_t next = kHeaderWords, sites = loaded.device_site_count();
  auto place = [&](Word part, uint64_t words) {
    header[part] = std::exchange(next, next + round_up(words, kWordsPerLine));
  };
  bool sends = loaded.table["sends_messages"].number;
  module.counters.resize(loaded.table["counters"].items.size());
  header[kSiteBase] = loaded.device_base;
  header[kCounterStride] = round_up(module.counters.size(), kWordsPerLine);
  header[kTallyCount] = sends ? kTalliesPerSite * sites + 1 : 0;
  header[kMessageCapacity] = sends ? message_words() : 0;
  place(kArguments, kMostArguments);
  place(kCounters, kShards * header[kCounterStride]);
  place(kIndexedCounters, loaded.table["indexed_counters"].items.size() * sites);
  place(kTallies, 2 * header[kTallyCount]);
  place(kMessages, 0);
}

instrument_module* open_module(std::string_view table, const char* results) {
  auto* module = new instrument_module{std::string(table), results, {}, {}, {}, {}, false};
  module->unit.table = module->table.data();
  module->unit.table_size = table.size();
  module->unit.results = module->results.c_str();
  LoadedModule& loaded = register_unit(module->unit, state().guest.get());
  lay_out(*module);
  std::lock_guard lock(state().mutex);
  for (Observer* observer : observers()) observer->bind(loaded);
  state().modules.push_back(module);
  return module;
}

void add_counters(instrument_module& module, const uint64_t* words) {
  using namespace buffer;
  const uint64_t* header = module.header;
  for (unsigned shard = 0; shard < kShards; ++shard)
    for (size_t counter = 0; counter < module.counters.size(); ++counter)
      module.counters[counter] +=
          words[header[kCounters] + shard * header[kCounterStride] + counter];
  for (uint64_t at = header[kIndexedCounters]; at < header[kTallies]; ++at)
    if (words[at]) module.indexed[at - header[kIndexedCounters]] += words[at];
  module.has_counted = !module.counters.empty() || !module.indexed.empty();
}

void store_counters(instrument_module& module) {
  if (!std::exchange(module.has_counted, false)) return;
  JsonArray values, indexed;
  for (uint64_t& value : module.counters) values.add(std::exchange(value, 0));
  for (auto [slot, value] : std::exchange(module.indexed, {}))
    indexed.add(JsonArray().add(slot).add(value));
  write_counters(*module.unit.module, values, indexed);
}

// Tools see a launch as they do a CUDA one, once it has ended and before its messages.
void announce(const instrument_module& module, const instrument_launch& launch, uint64_t dropped) {
  Event event;
  event.kind = Kind::launch;
  event.stream = nullptr;
  event.kernel = event.symbol = launch.kernel;
  event.module = module.unit.module;
  event.size = dropped;  // the messages that did not fit
  event.grid = {launch.groups[0], launch.groups[1], launch.groups[2]};
  event.block = {launch.group_size[0], launch.group_size[1], launch.group_size[2]};
  for (Observer* observer : observers()) observer->after(event);
}

uint64_t message_words_used(const instrument_module& module, const uint64_t* words) {
  return std::min(words[buffer::kMessageWordsWanted], module.header[buffer::kMessageCapacity]);
}

// Delivers a launch's messages, and returns false if they do not all hold together, as after a wild
// write.
bool deliver_messages(const instrument_module& module, const uint64_t* words) {
  using namespace buffer;
  const uint64_t *header = module.header, *next = words + header[kMessages];
  const uint64_t* end = next + message_words_used(module, words);
  while (next < end && *next) {
    detail::MessageHeader message{*next & ~uint64_t{kIsTallied}};
    if (!sender_of(message) || message.words() >= end - next ||
        !module.unit.module->has_site(message.site()))
      return false;
    uint64_t payload[256];
    std::copy_n(next + 1, message.words(), payload);
    if (*next & kIsTallied && message.words()) {
      bool is_counted = payload[0] < header[kTallyCount];
      payload[0] = is_counted ? words[header[kTallies] + 2 * payload[0] + 1] : 1;
    }
    deliver(message, payload);
    next += 1 + message.words();
  }
  return next == end || words[kMessagesDropped];
}

void store(bool is_checkpoint) {
  std::lock_guard lock(state().mutex);
  SessionScope inside(state().guest.get());
  for (instrument_module* module : state().modules) store_counters(*module);
  for (Observer* observer : observers()) observer->collect(false);
  if (is_checkpoint)
    for (Observer* observer : observers()) observer->checkpoint(state().guest.get());
  store_everything();
}

void end(bool is_dying) {
  std::unique_lock lock = lock_at_end(state().mutex, is_dying);
  if (!lock) return;
  std::vector<void (*)(int)> callbacks = state().before_end;
  lock.unlock();  // a launcher takes its own locks first
  for (auto collect : callbacks) collect(is_dying);
  if (is_dying)
    for (Observer* observer : observers()) observer->salvage();
  store(false);
}

}  // namespace

namespace instrument::runtime {

void* LoadedModule::address(const std::string& symbol) const {
  mark_incomplete("the variable " + symbol + " can be found only under CUDA");
  return nullptr;
}

void LoadedModule::set(const std::string& name, const void*, size_t) {
  mark_incomplete("a tool's variable " + name + " can be set only under CUDA");
}

void collect_after_crash() { end(true); }

// Starts afresh in a forked child, which reports only what it launches itself.
void forget_devices() {
  State* fresh = new State;
  for (instrument_module* module : fresh->modules = state().modules) {
    std::fill(module->counters.begin(), module->counters.end(), 0);
    module->indexed.clear();
    module->has_counted = false;
  }
  state_pointer() = fresh;
}

}  // namespace instrument::runtime

instrument_module* instrument_open_module(const char* table, size_t size, const char* results) {
  instrument_module* module = open_module({table, size}, results);
  start_service_thread();
  atexit([] { end(false); });
  return module;
}

instrument_module* instrument_open_guest(const char* table, size_t size, const char* results) {
  auto guest = std::make_shared<Session>();
  guest->observers = observers();
  if (state().guest || !open_session(guest, results)) return nullptr;
  state().guest = guest;
  instrument_module* module = open_module({table, size}, "");
  module->results = results_file("jsonl", guest.get());
  return module;
}

const char* instrument_guest_file(const instrument_module* module) {
  return module->results.c_str();
}

void instrument_close_guest(instrument_module*) {
  store(true);
  close_session(*state().guest);
}

size_t instrument_state_prefix(const instrument_module* module) {
  return sizeof(uint64_t) * module->header[buffer::kMessages];
}

size_t instrument_state_size(const instrument_module* module) {
  return instrument_state_prefix(module) +
         sizeof(uint64_t) * module->header[buffer::kMessageCapacity];
}

void instrument_reset_state(const instrument_module* module, const instrument_launch* launch,
                            void* prefix) {
  auto* words = static_cast<uint64_t*>(memset(prefix, 0, instrument_state_prefix(module)));
  std::copy_n(module->header, buffer::kHeaderWords, words);
  words[buffer::kArgumentCount] = launch ? std::min(launch->argument_count, kMostArguments) : 0;
  for (unsigned index = 0; index < words[buffer::kArgumentCount]; ++index)
    words[words[buffer::kArguments] + index] = launch->argument_bytes[index];
}

size_t instrument_state_used(const instrument_module* module, const void* prefix) {
  return instrument_state_prefix(module) +
         sizeof(uint64_t) * message_words_used(*module, static_cast<const uint64_t*>(prefix));
}

void instrument_collect(instrument_module* module, const instrument_launch* launch,
                        const void* given) {
  const auto* words = static_cast<const uint64_t*>(given);
  std::lock_guard lock(state().mutex);
  SessionScope inside(state().guest.get());
  note_launch(*module->unit.module, launch ? launch->kernel : nullptr);
  if (launch) announce(*module, *launch, words[buffer::kMessagesDropped]);
  bool is_intact = std::equal(words, words + buffer::kArgumentCount, module->header);
  if (is_intact) add_counters(*module, words);
  if (!is_intact || !deliver_messages(*module, words))
    return mark_incomplete("the tools' state on the device was overwritten, or never set up");
  if (auto now = std::chrono::steady_clock::now(); now >= state().next_store) {
    state().next_store = now + kStoreInterval;
    store(false);
  }
  if (uint64_t dropped = words[buffer::kMessagesDropped]) {
    uint64_t wanted = (words[buffer::kMessageWordsWanted] * sizeof(uint64_t) >> 20) + 1;
    mark_incomplete(std::to_string(dropped) + " records" +
                    (launch ? std::string(" of ") + launch->kernel : "") +
                    " did not fit the tools' buffer; set " + kSizeSetting + "=" +
                    std::to_string(wanted));
  }
}

void instrument_flush() { store(true); }

void instrument_mark_incomplete(const char* reason) {
  SessionScope inside(state().guest.get());
  mark_incomplete(reason);
}

void instrument_before_end(void (*collect)(int)) {
  std::lock_guard lock(state().mutex);
  state().before_end.push_back(collect);
  atexit([] { end(false); });
}
