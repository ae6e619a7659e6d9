// The `gradpool` command.
#pragma once

namespace gradpool::cli {

// Returns the exit status: 0, 1 for a failure, or 2 for a wrong command line.
int Main(int argc, char** argv);

}  // namespace gradpool::cli
