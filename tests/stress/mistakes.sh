# shellcheck shell=bash
# Plausible mistakes that would corrupt memory, as edits to the real source. scripts/mistakes.sh
# reads this file.
#
#   mistake TITLE TARGET TEST   starts a record, and names the test that must catch it
#   edit FILE OLD NEW           replaces OLD, which must occur exactly once
#
# Edit only .cc files, so that a mutant costs one compilation.

timeline=sync/internal/timeline.cc
snapshot='event->snapshot = frontier.TakeSnapshot([this](Point p) { return table_.IsComplete(p); });'
record='TG_RETURN_IF_ERROR(FailIfAborted(table_.backend().RecordEvent(event->handle, tenant_.handle)));'
wait='TG_RETURN_IF_ERROR(FailIfAborted(table_.backend().WaitEvent(tenant_.handle, event.handle)));'
merge='if (point.stream() != id_) frontier.Merge(point);
  }'

mistake "1. Record before advancing the epoch" \
  //tests/sync:sync_test WorkSubmittedJustAfterARecordGetsALaterPoint
edit $timeline 'event->point = Advance();' ''
edit $timeline "$record" "$record event->point = Advance();"

mistake "2a. Record, then take the snapshot, both outside the lock" \
  //tests/sync:sync_test WaitThatRacesWithARecordStaysOutOfItsSnapshot
edit $timeline "$snapshot" ''
edit $timeline "$record" "mu_.Unlock(); $record $snapshot mu_.Lock();"

mistake "2b. Record under the lock, then take the snapshot outside it" \
  //tests/sync:sync_test SnapshotIsTakenBeforeTheRecord
edit $timeline "$snapshot" ''
edit $timeline "$record" "$record mu_.Unlock(); $snapshot mu_.Lock();"

mistake "3. Merge the live frontier" \
  //tests/sync:sync_test WaitLearnsOnlyWhatTheEventFollowed
edit $timeline 'for (const Point point : event.snapshot) {' \
  'Frontier& live = table_.Find(event.point.stream())->frontier;
  for (const Point point : live.TakeSnapshot([](Point) { return false; })) {'

mistake "4. Publish the frontier before the wait is enqueued" \
  //tests/sync:sync_test WaitIsNotSkippedWhileTheSameWaitIsStillOnItsWay
edit $timeline "$wait" ''
edit $timeline "$merge" "$merge $wait"

mistake "5. Reuse a block when any of its points is ordered" \
  //tests/memory:memory_test BlockIsReusedOnlyWhenEveryPointIsOrdered
edit memory/internal/pool/shard.cc 'if (blocker == block->others.end()) return false;' \
  'const auto ordered = [&](Point point) { return sync_.IsOrdered(point, block->lane->stream); };
  if (block->others.empty() || std::ranges::any_of(block->others, ordered)) return false;'

mistake "6a. Use a block on another stream without waiting for its birth" \
  //tests/memory:memory_test OtherStreamWaitsForTheBlocksPreviousUsers
edit memory/internal/pool/allocator.cc 'sync_->Wait(stream, allocation.birth_)' 'sync_->Check(stream)'

mistake "6b. Use a blob on another stream without waiting for its birth" \
  //tests/memory:memory_test BlobOnAnotherDeviceWaitsForTheBlocksPreviousUsers
edit memory/internal/blob/buffer_state.cc 'last_write_ = allocation.birth();' ''

mistake "7. Drop the birth from the fence" \
  //tests/memory:memory_test UnusedBlockStillCarriesItsPreviousUsers
edit memory/internal/pool/allocator.cc 'fence.Add(allocation.birth_);' ''

mistake "8. Mark a use when its view opens" \
  //tests/memory:memory_test UseIsMarkedWhenItsViewEnds
edit memory/view.cc 'if (use_.stream) fence.Add(state_->sync().Mark(*use_.stream));' ''
edit memory/internal/blob/buffer_state.cc 'state.Annotate(use);' \
  'state.Annotate(use);
  if (use.stream) {
    const Point opened = sync.Mark(*use.stream);
    const MutexLock lock(state.mu_);
    (use.access == Access::kWrite ? state.last_write_ : state.reads_).Add(opened);
  }'
