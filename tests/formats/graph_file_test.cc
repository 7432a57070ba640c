#include "formats/graphs/graph_file.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/parse_graph.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

constexpr std::string_view kJson = R"({
  "io_data_type": "DATA_TYPE_FLOAT16",
  "tensors": [{"uid": 1, "name": "x", "dims": [512, 8], "dimNames": ["tokens", ""]}]
})";
constexpr std::string_view kText = R"(# A comment.
io_data_type: DATA_TYPE_FLOAT16
tensors {uid: 1 name: "x" dims: [512, 8] dim_names: ["tokens", ""]}
)";

class GraphFile : public testing::Test {
 protected:
  ~GraphFile() override { std::filesystem::remove(path_); }

  absl::StatusOr<v1::Graph> Read(std::string_view bytes) const {
    std::ofstream(path_, std::ios::binary) << bytes;
    return ReadGraphFile(path_);
  }

  const std::string path_ = absl::StrCat(testing::TempDir(), "graph_file_", getpid());
  const std::string binary_ = ParseText<v1::Graph>(kText).SerializeAsString();
};

TEST_F(GraphFile, ReadsJsonTextAndBinary) {
  EXPECT_EQ(Read(binary_)->SerializeAsString(), binary_);
  for (const std::string_view text : {kJson, kText}) {
    const std::string windows = "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}});
    EXPECT_EQ(Read(text)->SerializeAsString(), binary_);
    EXPECT_EQ(Read(windows)->SerializeAsString(), binary_);
    EXPECT_EQ(Read(absl::StrReplaceAll(text, {{"\n", "\r"}}))->SerializeAsString(), binary_);
    EXPECT_EQ(Read(absl::StrReplaceAll(text, {{"\"x\"", "\"größe 尺寸\""}}))->tensors(0).name(),
              "größe 尺寸");
  }
}

TEST_F(GraphFile, GivesThePlaceAndCauseOfAnError) {
  EXPECT_THAT(Read("{\n\"tensors\": [\n{\"uuid\": 1}]}"),
              StatusIs(kInvalid, AllOf(HasSubstr(path_), HasSubstr("3:"), HasSubstr("uuid"))));
  EXPECT_THAT(Read("tensors {\n  uuid: 1\n}"),
              StatusIs(kInvalid, AllOf(HasSubstr(path_ + ":2:"), HasSubstr("uuid"))));
  EXPECT_THAT(Read(kJson.substr(0, 60)), StatusIs(kInvalid, HasSubstr("EOF")));
  EXPECT_THAT(Read(binary_.substr(0, binary_.size() - 3)),
              StatusIs(kInvalid, HasSubstr("cut short from byte 2")));
  EXPECT_THAT(Read("name: 'a'\n# \x1b[0m"),
              StatusIs(kInvalid, HasSubstr("control character at 2:3")));
  EXPECT_THAT(Read("\nname: 'gr\xF6n'"),
              StatusIs(kInvalid, HasSubstr(path_ + ":2:10: the text is not UTF-8")));
  EXPECT_THAT(Read("// A comment.\n{}"), StatusIs(kInvalid, HasSubstr("JSON has no comments")));
  EXPECT_THAT(Read(R"({"name": "a",})"), StatusIs(kInvalid, HasSubstr("no comma")));
  EXPECT_THAT(Read(R"({"tensors": [{},]})"), StatusIs(kInvalid, HasSubstr("no comma")));
  EXPECT_THAT(Read("[{}]"), StatusIs(kInvalid, HasSubstr("expected '{'")));
  EXPECT_THAT(Read(R"({"io_data_type": "HALF"})"),
              StatusIs(kInvalid, AllOf(HasSubstr("HALF"), HasSubstr("DATA_TYPE_FLOAT16"))));
  EXPECT_THAT(Read(" \n"), StatusIs(kInvalid, HasSubstr("empty")));
  EXPECT_THAT(Read("# Nothing yet."), StatusIs(kInvalid, HasSubstr("no tensors and no nodes")));
  EXPECT_THAT(Read("\xFF\xFE{"), StatusIs(kInvalid, HasSubstr("UTF-16")));
}

TEST_F(GraphFile, PlacesTheJsonErrorsThatProtobufDoesNot) {
  const auto says = [](std::string_view part) { return StatusIs(kInvalid, HasSubstr(part)); };
  EXPECT_THAT(Read("{\n \"io_data_type\": \"HALF\"}"), says("2:18: unknown enum value"));
  EXPECT_THAT(Read("{\n\"tensors\": ["), says("2:13: unexpected EOF"));
  EXPECT_THAT(Read("{\"name\": \"}\\\"/\"}\n}"), says("2:1: there is more text"));
  EXPECT_THAT(Read("{\n // Why.\n}"), says("2:2: JSON has no comments"));
  EXPECT_THAT(Read("{'name': 1}"), says("1:2: JSON's strings take double quotes"));
  EXPECT_THAT(Read("{“name”: 1}"), says("1:2: only strings may hold this character"));
  EXPECT_THAT(Read("{\"name: 1\n}"), says("1:10: a string is not closed"));
}

TEST_F(GraphFile, RefusesAKeyThatStandsTwice) {
  for (const std::string_view text : {
           R"({"name": "a", "name": "b"})",
           R"({"tensors": [{"uid": 1}], "tensors": [{"uid": 2}]})",
           R"({"tensors": [{"dim_names": ["a"], "dimNames": ["b"]}]})",
       }) {
    EXPECT_THAT(Read(text), StatusIs(kInvalid, AllOf(HasSubstr("1:"), HasSubstr("already"))))
        << text;
  }
}

TEST_F(GraphFile, SaysWhyItCannotRead) {
  EXPECT_THAT(ReadGraphFile(path_), StatusIs(absl::StatusCode::kNotFound, HasSubstr(path_)));
  EXPECT_THAT(ReadGraphFile(testing::TempDir()).status().message(), HasSubstr("Is a directory"));
}

}  // namespace
}  // namespace kernelwire
