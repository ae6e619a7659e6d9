#include "gradpool/autodiff/error.h"

#include <new>
#include <string>

namespace gradpool::autodiff {

Error::Error(absl::Status status)
    : std::runtime_error(std::string(status.message())), status_(std::move(status)) {}

absl::Status CurrentExceptionStatus() {
  try {
    throw;
  } catch (const Error& error) {
    return error.status().ok() ? absl::UnknownError("an Error with no cause") : error.status();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  } catch (...) {
    return absl::UnknownError("an exception that is not a std::exception");
  }
}

}  // namespace gradpool::autodiff
