// memcheck's findings for OpenCL.
#include "buffers.h"

#include "messages.h"

namespace memcheck {
namespace {

class Reporter final : public instrument::Observer {
 public:
  void bind(instrument::Module& module) override { modules_.push_back(&module); }

  void on_message(const instrument::Message& message) override {
    auto fault = message.as<BufferFault>();
    if (message.type == kUnchecked) {
      instrument::Location place = instrument::locate(message.site);
      return instrument::mark_incomplete(
          place.file + ":" + std::to_string(place.line) +
          ": memcheck cannot check a pointer that is in no buffer of known size");
    }
    instrument::Finding made = explain(message.type, fault, message.site);
    made.count = fault.count;
    instrument::report(made);
  }

 private:
  instrument::Finding explain(unsigned type, const BufferFault& fault, unsigned site) const {
    constexpr const char* kKinds[] = {"read", "write", "atomic"};
    std::string access = kKinds[(fault.description & 255) % 3] + (" of " + bytes(fault.length)) +
                         " by work-item " + coordinates(fault.item) + " of group " +
                         coordinates(fault.group);
    const instrument::Module& module = **std::find_if(
        modules_.begin(), modules_.end(), [&](auto* each) { return each->has_site(site); });
    // From buffers.py and overflow.py.
    const instrument::Json& words = module.data("memcheck")["objects"].at(fault.object);
    if (type == kOverflow)
      return explain_overflow(fault.offset, site, access, words, module.first_device_site());
    std::string object =
        words.at(0).text + (words.at(1).text.empty() ? "" : " '" + words.at(1).text + "'");
    std::string where =
        position(fault.offset, fault.length, fault.size) + sized(fault.size, object);
    if (type == kMisaligned)
      return finding("misaligned", site,
                     access + " needs an alignment of " + std::to_string(fault.description >> 8) +
                         (fault.size == instrument::buffer::kUnknownSize ? "" : ", and " + where));
    if (fault.size) return finding("out-of-bounds", site, access + " " + where);
    return finding(
        "null-pointer", site,
        access + " goes through a null pointer" + (object.empty() ? "" : ", the " + object));
  }

  std::vector<const instrument::Module*> modules_;
};

[[maybe_unused]] const bool is_observing = (instrument::observe(new Reporter), true);

}  // namespace
}  // namespace memcheck
