#include "tidegate/tools/training/run_checkpoint.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "libdeflate.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/safetensors_writer.h"
#include "tidegate/tools/training/checkpoint_record.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

constexpr std::string_view kRecord = "record";
constexpr Bytes kLargestRecord = 64_MiB;
constexpr auto kKinds = std::to_array<std::pair<StateKind, std::string_view>>(
    {{StateKind::kValue, "value/"},
     {StateKind::kFirstMoment, "first_moment/"},
     {StateKind::kSecondMoment, "second_moment/"}});

std::string ChecksumName(std::string_view tensor) { return absl::StrCat("crc32/", tensor); }

uint32_t Extend(uint32_t crc, std::span<const std::byte> bytes) {
  // A null buffer would start the sum again.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

struct State {
  safetensors::Entry entry;
  size_t parameter = 0;
  StateKind kind = StateKind::kValue;
};

// Every parameter of the model is trainable, and none is tied to another.
std::vector<State> StatesOf(const Gpt2& model) {
  std::vector<State> states;
  for (size_t i = 0; i < model.parameters().size(); ++i) {
    const ParameterInfo& parameter = model.parameters()[i];
    for (const auto& [kind, prefix] : kKinds) {
      states.push_back(
          {{absl::StrCat(prefix, parameter.name), Dtype::kF32, parameter.shape}, i, kind});
    }
  }
  return states;
}

// Fills in everything but `updates`, which only a save needs.
CheckpointRecord RecordOf(const Session& session) {
  const Gpt2Config& model = session.model().config();
  const Config& config = session.config();
  CheckpointRecord record{
      .steps = session.progress().steps,
      .batches = session.progress().batches,
      .decay_steps = std::max<int64_t>(
          1, config.lr_decay_steps != 0 ? config.lr_decay_steps : session.schedule().max_steps),
      .data_fingerprint = absl::StrCat(absl::Hex(session.loader().fingerprint(), absl::kZeroPad16)),
      .settings = DecisiveSettings(config)};
  record.settings.insert({{"model.n_layer", absl::StrCat(model.n_layer)},
                          {"model.n_head", absl::StrCat(model.n_head)},
                          {"model.n_embd", absl::StrCat(model.n_embd)},
                          {"model.n_inner", absl::StrCat(model.inner())},
                          {"model.n_positions", absl::StrCat(model.n_positions)},
                          {"model.vocab_size", absl::StrCat(model.vocab_size)},
                          {"model.layer_norm_epsilon", ExactText(model.layer_norm_epsilon)}});
  return record;
}

std::vector<std::string> ChangedSettings(const Settings& saved, const Settings& now) {
  Settings before = saved;
  // A key that was added after the checkpoint was saved counts as having had its default.
  before.merge(DecisiveSettings({}));
  std::vector<std::string> changes;
  for (const auto& [name, value] : before) {
    const auto current = now.find(name);
    if (current == now.end()) {
      changes.push_back(absl::StrCat("it has a setting unknown to this release, ", Quote(name)));
    } else if (current->second != value) {
      changes.push_back(absl::StrCat(name, " was ", value, " and is now ", current->second));
    }
  }
  return changes;
}

absl::Status CheckSameRun(const CheckpointRecord& saved, const Session& session) {
  const CheckpointRecord now = RecordOf(session);
  const Config& config = session.config();
  const std::string_view length = config.max_steps ? "training.max_steps" : "training.epochs";
  std::vector<std::string> changes = ChangedSettings(saved.settings, now.settings);
  if (saved.data_fingerprint != now.data_fingerprint) {
    changes.push_back(absl::StrCat("data.path, ", config.data_path, ", has other contents"));
  }
  if (saved.decay_steps != now.decay_steps && config.min_lr_ratio != 1) {
    changes.push_back(absl::StrCat(config.lr_decay_steps != 0 ? "training.lr_decay_steps" : length,
                                   " moves the end of the learning rate's decay from step ",
                                   saved.decay_steps, " to ", now.decay_steps,
                                   " (lr_decay_steps = ", saved.decay_steps, " keeps it)"));
  }
  if (saved.steps > session.schedule().max_steps) {
    changes.push_back(absl::StrCat(length, " ends the run after ", session.schedule().max_steps,
                                   " steps, and ", saved.steps, " are done"));
  } else if (changes.empty() && saved.batches != session.BatchesIn(saved.steps)) {
    changes.push_back(absl::StrCat(length, " changes the batches of the last step that is done"));
  }
  if (changes.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(config.file, " would change this run: ", absl::StrJoin(changes, "; "),
                   ". Undo that, or start a new run in another folder."));
}

// Reads one tensor from start to end.
class Reader {
 public:
  // Any shape will do if `entry` has none.
  static absl::StatusOr<Reader> Open(const Checkpoint& checkpoint,
                                     const safetensors::Entry& entry) {
    const TensorInfo* tensor = checkpoint.Find(entry.name);
    if (tensor == nullptr || tensor->type_name() != DtypeName(entry.dtype) ||
        (!entry.shape.empty() && tensor->shape != entry.shape)) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor ", Quote(entry.name), " is missing or misshapen"));
    }
    TG_ASSIGN_OR_RETURN(auto file, internal::File::Reopen(*tensor->data.file));
    return Reader(checkpoint, *tensor, std::move(file));
  }

  Bytes size() const { return tensor_->data.length; }

  absl::Status Read(std::span<std::byte> bytes) {
    TG_RETURN_IF_ERROR(file_->Read(tensor_->data.offset + done_, bytes));
    done_ += bytes.size();
    crc_ = Extend(crc_, bytes);
    return absl::OkStatus();
  }

  // Compares the checksum. Call it after reading the last byte.
  absl::Status Verify() const {
    TG_ASSIGN_OR_RETURN(Reader checksum,
                        Open(*checkpoint_, {ChecksumName(tensor_->name), Dtype::kU8, {4}}));
    uint32_t expected = 0;
    TG_RETURN_IF_ERROR(checksum.Read(std::as_writable_bytes(std::span(&expected, 1))));
    if (expected == crc_) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("it is damaged: tensor ", Quote(tensor_->name), " fails its checksum"));
  }

 private:
  Reader(const Checkpoint& checkpoint, const TensorInfo& tensor,
         std::shared_ptr<internal::File> file)
      : checkpoint_(&checkpoint), tensor_(&tensor), file_(std::move(file)) {}

  const Checkpoint* checkpoint_;
  const TensorInfo* tensor_;
  std::shared_ptr<internal::File> file_;
  uint64_t done_ = 0;
  uint32_t crc_ = 0;
};

absl::StatusOr<CheckpointRecord> ReadRecord(const Checkpoint& checkpoint) {
  TG_ASSIGN_OR_RETURN(Reader reader, Reader::Open(checkpoint, {std::string(kRecord), Dtype::kU8}));
  if (reader.size() > kLargestRecord) return absl::InvalidArgumentError("its record is too large");
  std::string text(reader.size().count(), '\0');
  TG_RETURN_IF_ERROR(reader.Read(std::as_writable_bytes(std::span(text))));
  // The version comes first, since a newer one may keep its checksums in another way.
  TG_ASSIGN_OR_RETURN(CheckpointRecord record, CheckpointRecord::FromJson(text));
  TG_RETURN_IF_ERROR(reader.Verify());
  return record;
}

absl::Status Restore(const Checkpoint& checkpoint, Session& session) {
  TG_ASSIGN_OR_RETURN(const CheckpointRecord record, ReadRecord(checkpoint));
  TG_RETURN_IF_ERROR(CheckSameRun(record, session));
  if (record.steps == 0) return session.LoadFirstWeights();
  StepBuilder& builder = session.builder();
  for (const State& state : StatesOf(session.model())) {
    TG_ASSIGN_OR_RETURN(Reader reader, Reader::Open(checkpoint, state.entry));
    TG_RETURN_IF_ERROR(builder.Import(state.parameter, state.kind, [&](std::span<float> values) {
      return reader.Read(std::as_writable_bytes(values));
    }));
    TG_RETURN_IF_ERROR(reader.Verify());
  }
  for (size_t i = 0; i < session.model().parameters().size(); ++i) {
    const std::string& name = session.model().parameters()[i].name;
    if (!record.updates.contains(name)) {
      return absl::InvalidArgumentError(absl::StrCat("its record has no updates for ", name));
    }
    TG_RETURN_IF_ERROR(builder.SetUpdates(i, record.updates.at(name)));
  }
  return session.Seek({.steps = record.steps, .batches = record.batches});
}

}  // namespace

absl::Status SaveCheckpoint(const Session& session, const std::string& path) {
  CheckpointRecord record = RecordOf(session);
  std::vector<State> states;
  if (record.steps > 0) states = StatesOf(session.model());
  std::vector<safetensors::Entry> entries;
  for (const State& state : states) {
    entries.push_back(state.entry);
    TG_ASSIGN_OR_RETURN(record.updates[session.model().parameters()[state.parameter].name],
                        session.builder().updates(state.parameter));
  }
  const std::string text = record.ToJson();
  entries.push_back({std::string(kRecord), Dtype::kU8, {std::ssize(text)}});
  // The checksums are U8 tensors and come last, so that the writer asks for each one after the
  // tensor that it covers.
  std::vector<uint32_t> crcs(entries.size());
  for (size_t i = 0; i < crcs.size(); ++i) {
    entries.push_back({ChecksumName(entries[i].name), Dtype::kU8, {4}});
  }

  return safetensors::Write(path, entries, [&](size_t i, safetensors::Append append) {
    if (i >= crcs.size()) return append(std::as_bytes(std::span(&crcs[i - crcs.size()], 1)));
    const auto add = [&](std::span<const std::byte> bytes) {
      crcs[i] = Extend(crcs[i], bytes);
      return append(bytes);
    };
    if (i == states.size()) return add(std::as_bytes(std::span(text)));
    return session.builder().Export(states[i].parameter, states[i].kind,
                                    [&](auto values) { return add(std::as_bytes(values)); });
  });
}

absl::Status RestoreCheckpoint(Session& session, const std::string& path) {
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  return WithContext(Restore(checkpoint, session), absl::StrCat("cannot resume from ", path));
}

}  // namespace tidegate::tools
