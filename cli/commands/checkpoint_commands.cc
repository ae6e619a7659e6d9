// The subcommands that make and read checkpoints.
#include <algorithm>
#include <cstdio>
#include <memory>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/text.h"
#include "checkpoint/export.h"
#include "checkpoint/file.h"
#include "checkpoint/folder.h"
#include "checkpoint/survey.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

using checkpoint::QuotePath;
using checkpoint::Surveyed;

const char* VerdictOn(const Surveyed& one) {
  if (one.set_aside) return "set aside as damaged";
  if (one.problems.empty()) return one.manifest ? "sound" : "unfinished";
  const absl::Status& first = one.problems.front();
  if (absl::IsFailedPrecondition(first)) return "of a newer format";
  return absl::IsDataLoss(first) || absl::IsNotFound(first) ? "damaged" : "unreadable";
}

void Print(const Surveyed& one) {
  absl::PrintF("%s: %s\n",
               Printable(one.number ? one.path.substr(one.path.rfind('/') + 1) : one.path),
               VerdictOn(one));
  for (const absl::Status& problem : one.problems) {
    absl::PrintF("  %s\n", Printable(std::string(problem.message())));
  }
  if (!one.manifest) return;
  const checkpoint::Manifest& manifest = *one.manifest;
  const size_t shards = manifest.parts.size();
  absl::PrintF("  written %s by %d %s, %s%s\n",
               absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", manifest.written, absl::UTCTimeZone()),
               shards, shards == 1 ? "shard" : "shards", FormatBytes(one.bytes),
               manifest.tag.empty() ? "" : ", tag " + Quote(manifest.tag));
  if (!one.shards.empty() && one.shards.size() < shards) {
    absl::PrintF("  this folder has only the %s %s\n",
                 one.shards.size() == 1 ? "part of shard" : "parts of shards",
                 absl::StrJoin(one.shards, ", "));
  }
  for (const auto& [name, step] : manifest.models) {
    absl::PrintF("  model %s: step %d\n", Quote(name), step);
  }
  for (const auto& [name, step] : manifest.accumulators) {
    absl::PrintF("  accumulator %s: step %d\n", Quote(name), step);
  }
}

absl::Status Inspect(const std::string& folder, int attempts = 100) {
  GP_ASSIGN_OR_RETURN(std::vector<Surveyed> all, checkpoint::Survey(folder));
  int sound = 0;
  int unsound = 0;
  for (Surveyed& one : all) {
    checkpoint::Verify(one, all);
    Print(one);
    std::fflush(stdout);
    if (one.set_aside) continue;
    if (!one.problems.empty()) ++unsound;
    if (one.problems.empty() && one.manifest) ++sound;
  }
  if (unsound > 0) {
    return Failure(absl::StatusCode::kDataLoss, "%d of the %d checkpoints in %s cannot be restored",
                   unsound, sound + unsound, QuotePath(folder));
  }
  if (sound > 0) return absl::OkStatus();
  // A daemon may have finished another meanwhile, and pruned all that were seen.
  GP_ASSIGN_OR_RETURN(all, checkpoint::Survey(folder));
  const auto is_finished = [](const Surveyed& one) { return one.manifest && !one.set_aside; };
  if (attempts > 1 && std::ranges::any_of(all, is_finished)) return Inspect(folder, attempts - 1);
  return checkpoint::NoCheckpointIn(folder);
}

absl::Status ExportModel(const checkpoint::ExportRequest& request) {
  GP_ASSIGN_OR_RETURN(const checkpoint::Exported done, checkpoint::Export(request));
  absl::PrintF("wrote model %s at step %d from %s to %s: %d tensor%s, %s\n", Quote(done.model),
               done.step, QuotePath(done.checkpoint), QuotePath(request.out), done.tensors,
               done.tensors == 1 ? "" : "s", FormatBytes(done.bytes));
  return absl::OkStatus();
}

absl::Status Checkpoint(const Daemon& daemon, const std::string& tag) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(daemon));
  GP_ASSIGN_OR_RETURN(const CheckpointInfo saved, client.Checkpoint(tag));
  absl::PrintF("wrote checkpoint %d%s\n", saved.number,
               saved.tag.empty() ? "" : ", tag " + Quote(saved.tag));
  for (const auto& [name, step] : saved.steps) absl::PrintF("  %s: step %d\n", Quote(name), step);
  return absl::OkStatus();
}

}  // namespace

Command CheckpointCommand() {
  const auto daemon = std::make_shared<Daemon>();
  const auto tag = std::make_shared<std::string>();
  daemon->client.timeout = absl::Hours(1);  // The whole state must reach the disk.
  Command command = {
      .name = "checkpoint",
      .summary = "Have a daemon write a checkpoint, and wait until it is durable",
      .examples = {"gradpool checkpoint", "gradpool checkpoint trainer:7411 --tag best"},
      .flags = {OnlyOnCommandLine(TextFlag("tag", "TAG", *tag, "One with a tag is never pruned"))},
      .run = [daemon, tag] { return Checkpoint(*daemon, *tag); }};
  AddDaemonFlags(command, *daemon);
  return command;
}

Command InspectCommand() {
  const auto folder = std::make_shared<std::string>();
  return {.name = "inspect",
          .summary = "List and verify the checkpoints in a folder, with no daemon",
          .examples = {"gradpool inspect /var/lib/gradpool"},
          .flags = {Argument(FolderFlag("dir", *folder, "A data folder, or one checkpoint's"))},
          .run = [folder] { return Inspect(*folder); }};
}

Command ExportCommand() {
  const auto request = std::make_shared<checkpoint::ExportRequest>();
  return {
      .name = "export",
      .summary = "Write a model's weights from a checkpoint to one safetensors file",
      .examples = {"gradpool export /var/lib/gradpool net.safetensors",
                   "gradpool export data best.safetensors --model resnet --tag best"},
      .flags = {Argument(FolderFlag("dir", request->folder, "A data folder, or one checkpoint's")),
                Argument(FileFlag("out", request->out, "The file to write")),
                OnlyOnCommandLine(
                    TextFlag("model", "NAME", request->model, "The model, if there are several")),
                OnlyOnCommandLine(CountFlag("checkpoint", request->number,
                                            "The checkpoint's number. By default the newest")),
                OnlyOnCommandLine(TextFlag("tag", "TAG", request->tag,
                                           "Take the newest checkpoint with this tag")),
                OnlyOnCommandLine(
                    Switch("skip-tables", request->skip_tables, "Write only the variables"))},
      .run = [request] { return ExportModel(*request); }};
}

}  // namespace gradpool::cli
