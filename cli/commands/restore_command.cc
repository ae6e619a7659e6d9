// `gradpool restore`: what is kept, and taking a model back from it.
#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/take_back.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/display/table.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

struct Options {
  checkpoint::Wish wish;
  bool only_list = false;
  std::string data_dir;
  Daemon daemon;
};

// As "trainer:7411" may, which other commands take in this place.
bool NameMayBeAddress(const Options& options) {
  if (options.wish.number || !options.wish.tag.empty() || !options.data_dir.empty()) return false;
  const std::string& word = options.wish.name;
  const size_t colon = word.rfind(':');
  return colon != std::string::npos && colon + 1 < word.size() &&
         std::ranges::all_of(word.substr(colon + 1), absl::ascii_isdigit);
}

void Print(const std::vector<CheckpointInfo>& all, const std::string& only) {
  std::vector<Row> rows = {{"CHECKPOINT", "AGE", "SIZE", "TAG", "NAME", "STEP", ""}};
  for (const CheckpointInfo& one : all) {
    Row head = {std::to_string(one.number), Span(one.age), FormatBytes(one.bytes),
                one.tag.empty() ? "" : Name(one.tag)};
    for (const auto& [name, step] : one.steps) {
      if (!only.empty() && name != only) continue;
      const bool is_diverging = std::ranges::count(one.diverging, name) > 0;
      Row& row = rows.emplace_back(std::exchange(head, Row(head.size())));
      row.insert(row.end(), {Name(name), std::to_string(step), is_diverging ? "diverging" : ""});
    }
  }
  Lines lines;
  if (rows.size() > 1) {
    AddTable(rows, "rrrllrl", "", lines);
    lines.insert(lines.end(), {"", "Take one back with: gradpool restore NAME [--checkpoint N]"});
  } else {
    lines.push_back("No checkpoint has " + (only.empty() ? "anything" : Quote(only)) + ".");
  }
  for (const std::string& line : lines) absl::PrintF("%s\n", line);
}

absl::StatusOr<std::vector<CheckpointInfo>> List(const Options& options) {
  if (options.data_dir.empty()) {
    GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(options.daemon));
    return client.ListCheckpoints();
  }
  GP_ASSIGN_OR_RETURN(const auto all, checkpoint::ListCheckpoints(options.data_dir));
  return checkpoint::InfoOf(all);
}

absl::StatusOr<CheckpointInfo> TakeBack(const Options& options) {
  const checkpoint::Wish& wish = options.wish;
  if (options.data_dir.empty()) {
    GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(options.daemon));
    return client.Restore(wish.name, {wish.number, wish.tag});
  }
  // Opening would create a folder whose name was mistyped.
  GP_RETURN_IF_ERROR(checkpoint::ListFolder(options.data_dir).status());
  absl::StatusOr<checkpoint::Folder> folder = checkpoint::Folder::Open(options.data_dir, {});
  if (absl::IsAlreadyExists(folder.status())) {
    return FailedPrecondition("a daemon is using %s, so give its address in place of --data-dir",
                              checkpoint::QuotePath(options.data_dir));
  }
  GP_RETURN_IF_ERROR(folder.status());
  const absl::StatusOr<checkpoint::Listed> source = checkpoint::TakeBack(*folder, wish);
  GP_RETURN_IF_ERROR(WithContext(source.status(), "restoring " + Quote(wish.name)));
  return checkpoint::InfoOf(*source);
}

// The newest checkpoints have the restored step, and the one before them has what was replaced.
void SayHowToUndo(const std::vector<CheckpointInfo>& all, const CheckpointInfo& source,
                  const std::string& name) {
  const auto is_as_restored = [&](const CheckpointInfo& one) {
    return one.steps.contains(name) && one.steps.at(name) == source.steps.at(name);
  };
  const auto before =
      std::find_if_not(std::ranges::find_if(all, is_as_restored), all.end(), is_as_restored);
  if (before == all.end() || before->number < source.number || !before->steps.contains(name))
    return;
  absl::PrintF("To return to step %d, restore it with --checkpoint %d\n", before->steps.at(name),
               before->number);
}

absl::Status Restore(Options options) {
  checkpoint::Wish& wish = options.wish;
  const bool is_chosen = wish.number || !wish.tag.empty();
  if (wish.number && !wish.tag.empty())
    return InvalidArgument("--checkpoint and --tag each choose a checkpoint; give only one");
  if (NameMayBeAddress(options) && options.daemon.address.empty())
    options.daemon.address = std::exchange(wish.name, "");
  if (wish.name.empty() || options.only_list) {
    if (is_chosen) return InvalidArgument("--checkpoint and --tag are for taking back a NAME");
    GP_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, List(options));
    if (all.empty() && !options.data_dir.empty())
      return checkpoint::NoCheckpointIn(options.data_dir);
    Print(all, wish.name);
    return absl::OkStatus();
  }
  GP_ASSIGN_OR_RETURN(const CheckpointInfo source, TakeBack(options));
  absl::PrintF("%s is back at step %d, from checkpoint %d of %s ago\n", Quote(wish.name),
               source.steps.at(wish.name), source.number, Span(source.age));
  if (const auto all = List(options); all.ok()) SayHowToUndo(*all, source, wish.name);
  return absl::OkStatus();
}

}  // namespace

Command RestoreCommand() {
  const auto options = std::make_shared<Options>();
  options->daemon.client.require_all_shards = false;
  options->daemon.client.timeout = absl::Hours(1);  // It reads a checkpoint, and writes two.
  checkpoint::Wish& wish = options->wish;
  Command command = {
      .name = "restore",
      .summary = "List the checkpoints that are kept, or take a model back from one",
      .examples = {"gradpool restore", "gradpool restore resnet",
                   "gradpool restore resnet trainer:7411 --checkpoint 118",
                   "gradpool restore resnet --tag best --data-dir gradpool-data/7411"},
      .flags = {OptionalArgument(TextFlag("name", "NAME", wish.name,
                                          "What to take back. Without it, all is listed")),
                OnlyOnCommandLine(
                    CountFlag("checkpoint", wish.number,
                              "Its number. By default the newest in which NAME was not diverging")),
                OnlyOnCommandLine(
                    TextFlag("tag", "TAG", wish.tag, "The newest checkpoint with this tag")),
                OnlyOnCommandLine(
                    Switch("list", options->only_list, "Only list the checkpoints that have NAME")),
                OnlyOnCommandLine(FolderFlag("data-dir", options->data_dir,
                                             "Work on this folder, with no daemon"))},
      .run = [options] { return Restore(*options); }};
  AddDaemonFlags(command, options->daemon);
  std::ranges::find(command.flags, "address", &Flag::name)->is_overruled = [options] {
    return NameMayBeAddress(*options);
  };
  return command;
}

}  // namespace gradpool::cli
