// Hands out handles as the driver does, for the CPU device, which has no textures.
#include <set>

namespace {
std::set<unsigned long long> textures, surfaces;

int create(std::set<unsigned long long>& live, unsigned long long* handle) {
  for (*handle = 1; !live.insert(*handle).second;) ++*handle;
  return 0;
}
}  // namespace

extern "C" {
int cuTexObjectCreate(unsigned long long* handle) { return create(textures, handle); }
int cuSurfObjectCreate(unsigned long long* handle) { return create(surfaces, handle); }
int cuTexObjectDestroy(unsigned long long handle) { return !textures.erase(handle); }
int cuSurfObjectDestroy(unsigned long long handle) { return !surfaces.erase(handle); }
int cuArrayDestroy() { return 0; }
}
