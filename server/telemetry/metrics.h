#pragma once

#include <string>

#include "server/engine/engine.h"
#include "server/telemetry/call_recorder.h"
#include "server/telemetry/log.h"

namespace kernelwire {

// The metrics as they stand, in Prometheus's text format. No label's value comes from a client.
//
// They are gathered here, when someone asks, from counts that are kept anyway. Prometheus's own
// histograms would take a lock for every call.
std::string FormatMetrics(Engine& engine, const CallRecorder& calls, const Log& log, bool ready);

}  // namespace kernelwire
