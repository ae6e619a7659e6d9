// What the C++ in the docs takes for granted: the headers, and a server at $GRADPOOL_ADDRESS.
#pragma once

#include <cmath>
#include <cstdlib>

#include "gradpool/autodiff.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "gradpool/worker_optimizer.h"
#include "gtest/gtest.h"

class DocsTest : public testing::Test {
 protected:
  DocsTest() { setenv("GRADPOOL_ADDRESS", server_.address().c_str(), /*replace=*/1); }

 private:
  gradpool::Server server_ = gradpool::Server::Start().value();
};
