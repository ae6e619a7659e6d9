#include "cli/cli.h"

int main(int argc, char** argv) { return gradpool::cli::Main(argc, argv); }
