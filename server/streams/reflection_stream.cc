// gRPC's reflection protocol. The library's own service runs on threads of its own, and gives no
// way to refuse a caller.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/empty.pb.h>
#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/text/text.h"
#include "server/network/fixed_peers.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"

namespace gradpool::server {
namespace {

namespace pb = google::protobuf;

// Compiling reflection.proto in would abort any program that has its own copy. So its messages are
// read and written as the unknown fields of an empty one, by these numbers.
using Fields = pb::UnknownFieldSet;
enum RequestField { kFileByName = 3, kFileBySymbol = 4, kExtensionNumbers = 6, kListServices = 7 };
enum ResponseField { kOriginalRequest = 2, kFiles = 4, kNumbers = 5, kServices = 6, kError = 7 };

Fields& FieldsOf(pb::Empty& message) {
  return *pb::Empty::GetReflection()->MutableUnknownFields(&message);
}

// A message whose first field is these strings or messages.
std::string ListOf(const std::vector<std::string>& values) {
  pb::Empty message;
  for (const std::string& value : values) FieldsOf(message).AddLengthDelimited(1, value);
  return message.SerializeAsString();
}

std::string NotFound(const std::string& message) {
  pb::Empty error;
  FieldsOf(error).AddVarint(1, static_cast<int>(absl::StatusCode::kNotFound));
  FieldsOf(error).AddLengthDelimited(2, message);
  return error.SerializeAsString();
}

std::string FileWithImports(const pb::FileDescriptor& first) {
  std::vector<const pb::FileDescriptor*> files = {&first};
  std::vector<std::string> encoded;
  while (encoded.size() < files.size()) {
    const pb::FileDescriptor& file = *files[encoded.size()];
    for (int i = 0; i < file.dependency_count(); ++i) {
      if (std::ranges::count(files, file.dependency(i)) == 0) files.push_back(file.dependency(i));
    }
    pb::FileDescriptorProto described;
    file.CopyTo(&described);
    encoded.push_back(described.SerializeAsString());
  }
  return ListOf(encoded);
}

void Answer(const Fields& request, Fields& response) {
  const pb::DescriptorPool& pool = *pb::DescriptorPool::generated_pool();
  for (int i = 0; i < request.field_count(); ++i) {
    if (request.field(i).type() != pb::UnknownField::TYPE_LENGTH_DELIMITED) continue;
    const int asked = request.field(i).number();
    const std::string name(request.field(i).length_delimited());
    if (asked == kListServices) {
      return response.AddLengthDelimited(
          kServices, ListOf({ListOf({wire::kService}), ListOf({kShardService})}));
    }
    if (asked == kExtensionNumbers) return response.AddLengthDelimited(kNumbers, ListOf({name}));
    if (asked != kFileByName && asked != kFileBySymbol) continue;
    const pb::FileDescriptor* file =
        asked == kFileByName ? pool.FindFileByName(name) : pool.FindFileContainingSymbol(name);
    if (file != nullptr) return response.AddLengthDelimited(kFiles, FileWithImports(*file));
    return response.AddLengthDelimited(kError, NotFound("there is no " + Quote(name)));
  }
  response.AddLengthDelimited(kError, NotFound("no file or symbol was asked for"));
}

class ReflectionStream final : public Stream {
 public:
  using Stream::Stream;

 private:
  Access needed_access() const override { return Access::kRead; }
  void Begin() override { ReadNext(); }
  void OnClosed() override {}

  void ReadNext() {
    Read([this](const grpc::ByteBuffer* message) {
      pb::Empty request;
      const absl::Status status =
          message != nullptr ? wire::ParseMessage(*message, request) : absl::OkStatus();
      if (message == nullptr || !status.ok()) return Finish(status);
      pb::Empty response;
      FieldsOf(response).AddLengthDelimited(kOriginalRequest, request.SerializeAsString());
      Answer(FieldsOf(request), FieldsOf(response));
      Write(wire::MakeFrame(response), [this] { ReadNext(); });
    });
  }
};

}  // namespace

std::shared_ptr<Stream> NewReflectionStream(Daemon& daemon, OpenStreams& streams) {
  return std::make_shared<ReflectionStream>(daemon, streams);
}

}  // namespace gradpool::server
