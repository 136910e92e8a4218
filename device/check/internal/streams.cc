#include "tidegate/device/check/internal/streams.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"

namespace tidegate::internal::check {

void StreamTable::AddOwn(StreamHandle stream, std::string_view name) {
  foreign_ids_.erase(KeyOf(stream));
  own_[KeyOf(stream)] = order_.Add(std::string(name));
}

void StreamTable::RemoveOwn(StreamHandle stream, Actor actor) {
  if (FindOwn(stream) == actor) own_.erase(KeyOf(stream));
  order_.End(actor);
}

std::optional<Actor> StreamTable::FindOwn(StreamHandle stream) const {
  const auto own = own_.find(KeyOf(stream));
  return own == own_.end() ? std::nullopt : std::optional(own->second);
}

std::optional<StreamTable::Name> StreamTable::Find(StreamHandle stream) const {
  if (const std::optional<Actor> own = FindOwn(stream)) return Name{*own, true};
  const auto id = foreign_ids_.find(KeyOf(stream));
  return id == foreign_ids_.end() ? std::nullopt : std::optional(Name{id->second});
}

StreamTable::Name StreamTable::Identify(StreamHandle stream, const StreamInfo& info) {
  if (const std::optional<Actor> own = FindOwn(stream)) return {*own, true};
  SweepIfDue();
  if (!info.thread_relative) foreign_ids_[KeyOf(stream)] = info.id;
  return {info.id};
}

Actor StreamTable::ActorOf(Name name) {
  if (name.own) return name.number;
  const auto [found, is_new] = foreign_actors_.try_emplace(name.number);
  if (is_new) found->second = order_.Add(absl::StrCat("imported #", name.number));
  return found->second;
}

void StreamTable::SweepIfDue() {
  if (foreign_ids_.size() + foreign_actors_.size() < sweep_at_) return;
  absl::erase_if(foreign_actors_, [this](const auto& pair) {
    if (!order_.IsIdle(pair.second)) return false;
    order_.End(pair.second);
    return true;
  });
  absl::erase_if(foreign_ids_,
                 [this](const auto& pair) { return !foreign_actors_.contains(pair.second); });
  sweep_at_ = std::max(kMinSweepSize, 2 * (foreign_ids_.size() + foreign_actors_.size()));
}

}  // namespace tidegate::internal::check
