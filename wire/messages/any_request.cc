#include "wire/messages/any_request.h"

namespace gradpool::wire {

v1::Call* CallOf(v1::AnyRequest& request) {
  const auto* method = v1::AnyRequest::descriptor()->FindFieldByNumber(request.method_case());
  if (method == nullptr) return nullptr;
  auto* chosen = v1::AnyRequest::GetReflection()->MutableMessage(&request, method);
  const auto* call = method->message_type()->FindFieldByNumber(v1::StopRequest::kCallFieldNumber);
  return static_cast<v1::Call*>(chosen->GetReflection()->MutableMessage(chosen, call));
}

}  // namespace gradpool::wire
