// The loaders of the examples' data sets.
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "examples/data/accuracy.h"
#include "examples/data/fashion_mnist.h"
#include "examples/data/wordnet.h"
#include "tests/support/matchers.h"

namespace gradpool::examples {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Must;

TEST(FashionMnistTest, HasTenBalancedClassesOfNormalisedImages) {
  const FashionMnist data = Must(FashionMnist::Load(FashionMnist::kTest));
  const ImageBatch all = data.All();
  ASSERT_EQ(all.images.shape(), (Shape{10'000, 784}));
  for (int32_t label = 0; label < FashionMnist::kClasses; ++label) {
    EXPECT_EQ(std::ranges::count(all.labels.values<int32_t>(), label), 1000);
  }
  std::mt19937_64 random(1);
  const std::vector<double> pixels = data.Sample(500, random).images.ToDoubles();
  const auto count = static_cast<double>(pixels.size());
  EXPECT_NEAR(std::reduce(pixels.begin(), pixels.end()) / count, 0, 0.1);
  EXPECT_NEAR(std::transform_reduce(pixels.begin(), pixels.end(), pixels.begin(), 0.0) / count, 1,
              0.1);
  EXPECT_EQ(data.Range(9'990, 10'100).labels.size(), 10);
}

TEST(WordNetTest, HoldsOutEveryTenthGlossOf45Classes) {
  const WordNet data = Must(WordNet::Load());
  EXPECT_EQ(data.train.size() + data.test.size(), 117'659);
  EXPECT_EQ(data.test.size(), 11'765);
  std::set<int32_t> labels;
  for (const Gloss& gloss : data.train) labels.insert(gloss.label);
  EXPECT_EQ(labels.size(), WordNet::kClasses);
  EXPECT_THAT(Tokenize("(of a Dog) 2nd; \"x-ray\""),
              testing::ElementsAre("of", "a", "dog", "2nd", "x", "ray"));
}

TEST(ExampleDataTest, MissingAndDamagedFilesSayWhatToInstall) {
  std::string directory = testing::TempDir() + "example_data_XXXXXX";
  ASSERT_NE(mkdtemp(directory.data()), nullptr);
  const auto images = [&] { return FashionMnist::Load(FashionMnist::kTest, directory); };
  EXPECT_TRUE(Fails(images(), StatusCode::kNotFound, {"install dataset-fashion-mnist"}));
  EXPECT_TRUE(Fails(WordNet::Load(directory), StatusCode::kNotFound, {"install wordnet-base"}));
  for (const char* name : {"/t10k-images-idx3-ubyte.gz", "/data.noun"}) {
    std::ofstream(directory + name) << "something else\n";
  }
  EXPECT_TRUE(Fails(images(), StatusCode::kDataLoss, {"wrong header"}));
  EXPECT_TRUE(Fails(WordNet::Load(directory), StatusCode::kDataLoss, {"line 1 of"}));
  std::filesystem::remove_all(directory);
}

TEST(ExampleDataTest, AccuracyIsTheShareOfRowsThatPeakAtTheirLabel) {
  const Tensor logits = Tensor::Of<float>({4, 2}, {1, 0, 0, 1, 2, 3, 5, 4});
  EXPECT_EQ(Accuracy(logits, Tensor::Vector<int32_t>({0, 1, 1, 1})), 0.75);
}

}  // namespace
}  // namespace gradpool::examples
