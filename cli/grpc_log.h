#pragma once

namespace gradpool::cli {

// Sends gRPC's own lines to our log, so that stderr has one format. This changes the whole process,
// and so a server that is embedded in another program does without it.
void CaptureGrpcLog();

}  // namespace gradpool::cli
