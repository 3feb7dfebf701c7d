// Wrappers of the calls that make and destroy texture and surface objects, and free their arrays.
#include "calls.h"

namespace instrument::runtime {
namespace {

// Returns whether an observer has dealt with the call.
bool tell(TextureChange change) {
  note_cuda_call(false);
  change.site = current_site(change.what == TextureChange::create ? Kind::allocate : Kind::free);
  bool is_done = false;
  for (Observer* observer : observers(current_session())) is_done |= observer->on_texture(change);
  return is_done;
}

size_t texel_bytes(const decltype(cudaResourceDesc{}.res.pitch2D)& rows) {
  return (rows.desc.x + rows.desc.y + rows.desc.z + rows.desc.w) / 8;
}

// A packed format is taken to have a byte for each channel, and none has less.
size_t texel_bytes(const decltype(CUDA_RESOURCE_DESC{}.res.pitch2D)& rows) {
  switch (rows.format) {
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return 4 * rows.numChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
      return 2 * rows.numChannels;
    default:
      return rows.numChannels;
  }
}

// The two APIs number the types of resource alike, and start each with its array or address.
template <class Description>
void describe(const Description& given, TextureChange& change) {
  const void* first;
  memcpy(&first, &given.res, sizeof first);
  const auto& rows = given.res.pitch2D;
  if (int(given.resType) == cudaResourceTypeLinear)
    change.address = first, change.size = given.res.linear.sizeInBytes;
  else if (int(given.resType) != cudaResourceTypePitch2D)
    change.array = first;
  else if (change.address = first; rows.height)
    change.size = (rows.height - 1) * rows.pitchInBytes + rows.width * texel_bytes(rows);
}

template <class... Rest>
cudaError_t create(bool is_surface, uint64_t* handle, const void* resource, Rest... rest) {
  Call call;
  if (call(handle, resource, rest...)) return call.status;
  TextureChange change{TextureChange::create, *handle, is_surface};
  if (call.is_driver)
    describe(*static_cast<const CUDA_RESOURCE_DESC*>(resource), change);
  else
    describe(*static_cast<const cudaResourceDesc*>(resource), change);
  tell(change);
  return cudaSuccess;
}

cudaError_t destroy(bool is_surface, uint64_t handle) {
  Call call;
  return handle && tell({TextureChange::destroy, handle, is_surface}) ? cudaSuccess : call(handle);
}

}  // namespace

extern "C" {

cudaError_t __instrument_create_texture(uint64_t* handle, const void* resource,
                                        const void* sampling, const void* view) {
  return create(false, handle, resource, sampling, view);
}

cudaError_t __instrument_create_surface(uint64_t* handle, const void* resource) {
  return create(true, handle, resource);
}

cudaError_t __instrument_destroy_texture(uint64_t handle) { return destroy(false, handle); }
cudaError_t __instrument_destroy_surface(uint64_t handle) { return destroy(true, handle); }

cudaError_t __instrument_free_array(const void* array) {
  Call call;
  // Afterwards, another thread may have the handle for a new array.
  if (array) tell({TextureChange::free_array, 0, false, array});
  return call(array);
}

cudaError_t __instrument_get_level(const void** level, const void* mipmap, unsigned number) {
  Call call;
  if (!call(level, mipmap, number)) tell({TextureChange::get_level, 0, false, *level, mipmap});
  return call.status;
}

}  // extern "C"
}  // namespace instrument::runtime
