#include "tidegate/tests/stress/fuzz/parsers.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <set>
#include <utility>

#include "absl/strings/str_split.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/trace/internal/snapshot.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/offload/internal/checkpoint/gguf.h"
#include "tidegate/offload/internal/checkpoint/safetensors.h"
#include "tidegate/offload/layers.h"
#include "tidegate/runtime/device_choice.h"
#include "tidegate/tests/offload/gguf_bytes.h"
#include "tidegate/tools/replay/allocation_file.h"
#include "tidegate/tools/training/checkpoint_record.h"
#include "tidegate/tools/training/config.h"

namespace tidegate::test {
namespace {

namespace safetensors = internal::safetensors;

void Require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "broken promise: " << promise << "\n";
  std::abort();
}

absl::Status ParseSafetensors(std::string_view file) {
  const Bytes size(file.size());
  TG_ASSIGN_OR_RETURN(const Bytes length, safetensors::ParseHeaderLength(file.substr(0, 64), size));
  Bytes end = safetensors::kLengthSize + length;
  Require(end <= size, "the header is inside the file");
  const std::string_view header = file.substr(safetensors::kLengthSize.count(), length.count());
  TG_ASSIGN_OR_RETURN(const auto tensors, safetensors::ParseHeader(header, size));
  std::set<std::string_view> names;
  for (const TensorInfo& tensor : tensors) {
    Require(names.insert(tensor.name).second, "names differ");
    Require(Bytes(tensor.data.offset) == end && tensor.data.length <= size - end,
            "tensors adjoin, inside the file");
    Require(ContiguousSize(tensor.dtype, tensor.shape) == absl::StatusOr<Bytes>(tensor.data.length),
            "a tensor has the size of its shape");
    end += tensor.data.length;
  }
  Require(end == size, "tensors fill the file");
  return absl::OkStatus();
}

std::string SafetensorsFile(std::string header, size_t data_size) {
  std::string length(safetensors::kLengthSize.count(), '\0');
  length[0] = static_cast<char>(header.size());
  return length + header.append(data_size, 'x');
}

absl::Status ParseGguf(std::string_view file) {
  namespace gguf = internal::gguf;
  const Bytes size(file.size());
  const auto read = [&](uint64_t offset, Bytes length) -> absl::StatusOr<std::string> {
    Require(offset <= file.size(), "a read starts inside the file");
    return std::string(file.substr(offset, length.count()));
  };
  TG_ASSIGN_OR_RETURN(const gguf::Header header, gguf::ParseHeader(read, size));
  Require(header.size <= size, "the header is inside the file");
  // As the first part, and as a later one after a first with another alignment.
  absl::Status verdict;
  for (const Bytes first_alignment : {8_B, gguf::kDefaultAlignment}) {
    const auto tensors = gguf::Locate(header, size, first_alignment);
    verdict = tensors.status();
    if (!tensors.ok()) continue;
    Require(tensors->size() == header.tensors.size(), "every tensor has a place");
    Bytes end = header.size;
    std::set<std::string_view> names;
    for (const TensorInfo& tensor : *tensors) {
      const Bytes start(tensor.data.offset);
      Require(names.insert(tensor.name).second, "names differ");
      Require(start >= end && start <= size && tensor.data.length <= size - start,
              "tensors are apart, inside the file");
      Require(start.count() % header.alignment.value_or(8) == 0, "a tensor is aligned");
      const absl::StatusOr<Bytes> plain = ContiguousSize(tensor.dtype, tensor.shape);
      Require(plain.ok() && (tensor.block_type.empty() ? *plain == tensor.data.length
                                                       : tensor.shape.back() % 32 == 0),
              "a tensor has the size of its shape, or rows of whole blocks");
      end = start + tensor.data.length;
    }
  }
  return verdict;
}

std::vector<std::string> GgufSeeds() {
  using namespace gguf_bytes;  // NOLINT(google-build-using-namespace)
  const std::string words = Array(kString, 2, Text("a") + Text("caf\xc3\xa9"));
  return {GgufFile({Tensor("blk.0.w", {32, 2}, kQ4Type, 0), Tensor("b", {}, kF32Type, 64)},
                   {Entry("name", kString, Text("model")), Entry("words", kArray, words)}, 96),
          GgufFile({Tensor("e", {0, 9}, kF32Type, 0), Tensor("t", {3}, kF32Type, 0)},
                   {Entry("general.alignment", kUint32, Number(8, 4)), Split(1, 2, 5)[0],
                    Entry("deep", kArray, Array(kArray, 2, words + Array(kUint16, 1, "xy")))},
                   16, 8)};
}

absl::Status ParseShardIndex(std::string_view text) {
  TG_ASSIGN_OR_RETURN(const safetensors::Index index, safetensors::ParseIndex(text));
  Require(!index.empty(), "an index lists a tensor");
  for (const auto& [name, shard] : index) {
    const std::filesystem::path path = std::filesystem::path("/folder") / shard.c_str();
    Require(path.lexically_normal().string().starts_with("/folder/"), "a shard is in the folder");
  }
  return absl::OkStatus();
}

absl::Status ParseAllocations(std::string_view text) {
  using tools::AllocationList;
  TG_ASSIGN_OR_RETURN(const AllocationList trace, tools::ParseAllocations(std::string(text)));
  Require(trace.streams <= AllocationList::kMaxStreams, "the streams are within the limit");
  Require(trace.operations.size() == 2 * trace.blocks.size(), "a block has two operations");
  std::vector<const AllocationList::Operation*> last(trace.blocks.size());
  Bytes live;
  Bytes peak;
  for (const AllocationList::Operation& operation : trace.operations) {
    Require(operation.block < last.size() && operation.stream < trace.streams, "indexes are valid");
    const AllocationList::Operation* before = std::exchange(last[operation.block], &operation);
    if (operation.kind == AllocationList::Operation::Kind::kAllocate) {
      Require(before == nullptr, "a block is allocated once");
      peak = std::max(peak, live += operation.size);
    } else {
      Require(before != nullptr && before->kind != operation.kind && before->size == operation.size,
              "a block is freed once, as it was allocated");
      live -= operation.size;
    }
    for (const uint16_t stream : trace.blocks[operation.block].used_on) {
      Require(stream < trace.streams, "a block is used on known streams");
    }
  }
  Require(peak == trace.peak_live && peak <= AllocationList::kMaxLive, "the peak is right");
  return absl::OkStatus();
}

absl::Status ParseSize(std::string_view text) {
  TG_ASSIGN_OR_RETURN(const Bytes size, Bytes::Parse(text));
  Require(Bytes::Parse(std::to_string(size.count())) == absl::StatusOr<Bytes>(size),
          "a count reads back");
  const absl::StatusOr<Bytes> printed = Bytes::Parse(size.ToString());
  Require(printed.ok() && *printed >= size && *printed <= size + size / 100 + 1_B,
          "a printed size reads back as enough, and at most 1% more");
  return absl::OkStatus();
}

absl::Status ParseDeviceName(std::string_view name) {
  const absl::StatusOr<DeviceChoice> choice = ChooseDevice(name);
  // The name was understood, but this machine has no such driver.
  if (absl::IsUnavailable(choice.status())) return absl::OkStatus();
  TG_RETURN_IF_ERROR(choice.status());
  Require(choice->backend->DescribeDevice(choice->device).ok(), "the device exists");
  return absl::OkStatus();
}

// One tensor's name to a line.
absl::Status ParseLayerNames(std::string_view text) {
  std::vector<TensorInfo> tensors;
  for (const std::string_view name : absl::StrSplit(text, '\n')) {
    tensors.push_back({.name = std::string(name)});
  }
  std::set<std::string> layers;
  std::set<const TensorInfo*> placed;
  for (const Layer& layer : FindLayers(tensors)) {
    Require(layers.insert(layer.name).second && !layer.tensors.empty(), "layers differ");
    for (const TensorInfo* tensor : layer.tensors) {
      Require(placed.insert(tensor).second, "no tensor is in two layers");
      Require(tensor->name.starts_with(layer.name), "a layer's name begins its tensors' names");
    }
  }
  Require(placed.size() == tensors.size(), "every tensor is in a layer");
  return absl::OkStatus();
}

absl::Status ParseTrainingConfig(std::string_view text) {
  const absl::StatusOr<tools::Config> config = tools::ParseConfig(text, "run.toml");
  Require(config.ok() || config.status().message().starts_with("run.toml:"), "the file is named");
  TG_RETURN_IF_ERROR(config.status());
  Require(!config->data_path.empty() && config->sequence_length > 0, "there is data");
  Require(config->batch_size > 0 && config->gradient_accumulation > 0, "a step has rows");
  Require(config->learning_rate >= 0 && config->step.optimizer.beta2 < 1, "AdamW is defined");
  Require(config->checkpoint.empty() == (config->n_head > 0), "there is exactly one model");
  return absl::OkStatus();
}

absl::Status ParseCheckpointRecord(std::string_view text) {
  using tools::CheckpointRecord;
  TG_ASSIGN_OR_RETURN(const CheckpointRecord record, CheckpointRecord::FromJson(text));
  Require(record.steps >= 0 && record.batches >= 0, "the position is valid");
  Require(CheckpointRecord::FromJson(record.ToJson()) == absl::StatusOr<CheckpointRecord>(record),
          "a record reads back");
  return absl::OkStatus();
}

std::string Utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

std::vector<std::string> SnapshotSeeds() {
  using enum internal::MemoryEvent::What;
  std::vector<internal::MemoryEvent> events;
  for (const auto what : {kMapped, kAllocated, kFreeRequested, kFreeCompleted, kAllocated}) {
    events.push_back(
        {.what = what, .device = 0, .address = 1UL << 40U, .size = 512_B, .label = "w"});
  }
  return {internal::SnapshotOf(events),
          "(lp0\n(dp1\nVaddress\nL8L\nsVtotal_size\nI64\nsS'blocks'\n(lp2\n("
          "Vstate\nVactive\nVsize\nI32\n"
          "Vhistory\n((Vreal_size\nI9\nVframes\n(NF0.5\nI01\ntdldp3\nag3\nasa."};
}

}  // namespace

bool Parser::Accepts(std::string_view input) const {
  const absl::Status status = parse(input);
  Require(status.ok() || (absl::IsInvalidArgument(status) && !status.message().empty()),
          "a refusal is kInvalidArgument, with a message: " + status.ToString());
  return status.ok();
}

std::span<const Parser> Parsers() {
  static const std::vector<Parser> parsers = {
      {"safetensors",
       ParseSafetensors,
       {SafetensorsFile(R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
                        R"("b\u00e9":{"dtype":"BF16","shape":[],"data_offsets":[24,26]}}  )",
                        26),
        SafetensorsFile(R"({"__metadata__":{"format":"pt","n":[null,true,-1.5e3]},)"
                        R"("e":{"shape":[0,4294967296],"data_offsets":[0,0],"dtype":"U8"}})",
                        0)}},
      {"gguf", ParseGguf, GgufSeeds()},
      {"shard_index",
       ParseShardIndex,
       {R"({"metadata":{"total_size":8},"weight_map":{"a":"1.safetensors","b":"./x/.y/2"}})"}},
      {"trace",
       ParseAllocations,
       {"id,lower,upper,size,stream,used_on\na,0,2,1024,0,1\nb,1,1,0x40,1,\"0,2\"\nTotal,,,1088\n",
        "sep=;\r\n# note\r\nID;Lower;Upper;Size\r\n1;0;3;1,024E+03\r\n2;1;2;\"1 024\"\r\n",
        Utf16("id\tlower\tupper\tsize\n0\t0\t1\t8\n"),
        "Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x10,64,0x0\n"
        "1,1,allocate failure,(nil),9,0x0\n1,2,free,0x10,64,0x2\n1,3,allocate,0x10,8,0x0\n"}},
      {"snapshot", ParseAllocations, SnapshotSeeds()},
      {"training_config",
       ParseTrainingConfig,
       {"[model]\ncheckpoint = 'gpt2' # caf\u00e9\n[data]\npath = \"a\\u00e9.txt\"\n"
        "sequence_length = 64\n[training]\nlearning_rate = 3e-4\nbatch_size = 0x1_0\n",
        "model = {n_layer=2, n_head=2, n_embd=8, n_positions=8, vocab_size=9}\r\n"
        "data.path = \"\"\"x\"\"\"\r\ndata.'sequence_length' = +8\r\noffload.weights = 'Home'"}},
      {"checkpoint_record",
       ParseCheckpointRecord,
       {R"({"format_version":1,"steps":5,"batches":10,"decay_steps":9,"data_fingerprint":"0f",)"
        R"("settings":{"training.seed":"0"},"updates":{"w":5},"later":[null,1.5]})"}},
      {"size", ParseSize, {"96MiB", "1.5 GB", "2g", "4096", "8191.99TiB"}},
      {"device_name", ParseDeviceName, {"host", "AUTO", "cuda", "cuda:0"}},
      {"layer_names", ParseLayerNames, {"h.0.ln_1.w\nh.10.fc1\nh.01/b\nlayer_3-x\nfc2.w\nhead"}},
  };
  return parsers;
}

}  // namespace tidegate::test
