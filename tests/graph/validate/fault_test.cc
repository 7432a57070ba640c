#include "graph/validate/fault.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/fault_summary.h"

namespace kernelwire {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

absl::Status TwoFaults() {
  return ToStatus(std::vector<Fault>{{Reason::kShapeMismatch, "nodes[0]", "first"},
                                     {Reason::kLimitExceeded, "tensors", "second"}});
}

absl::Status ThroughRpc(const absl::Status& status) {
  return FromRpcDetails(status.raw_code(), ToRpcMessage(status), ToRpcDetails(status));
}

TEST(Fault, AStatusCarriesEveryFault) {
  EXPECT_EQ(TwoFaults().code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(TwoFaults().message(), "first\nsecond");
  EXPECT_EQ(FaultSummary(TwoFaults()), "SHAPE_MISMATCH nodes[0]; LIMIT_EXCEEDED tensors");
  EXPECT_TRUE(ToStatus({}).ok());
  EXPECT_TRUE(FaultsOf(absl::InternalError("no faults")).empty());
}

TEST(Fault, EachReasonHasItsCode) {
  using enum absl::StatusCode;
  const auto code = [](Reason reason) { return Refuse(reason, "", "").code(); };
  EXPECT_EQ(code(Reason::kIndexOutOfRange), kInvalidArgument);
  EXPECT_EQ(code(Reason::kNoKernel), kUnimplemented);
  EXPECT_EQ(code(Reason::kOverloaded), kResourceExhausted);
  EXPECT_EQ(code(Reason::kBoundPlanNotFound), kNotFound);
  EXPECT_EQ(code(Reason::kPreviousCallFailed), kFailedPrecondition);
  EXPECT_EQ(code(Reason::kDeviceLost), kUnavailable);
}

TEST(Fault, SurvivesBothWireForms) {
  EXPECT_FALSE(RunBegan(TwoFaults()));
  EXPECT_TRUE(RunBegan(MarkRunBegan(TwoFaults())));
  for (const absl::Status& status :
       {TwoFaults(), MarkRunBegan(TwoFaults()), absl::CancelledError("plain"),
        MarkRunBegan(absl::InternalError("plain"))}) {
    EXPECT_EQ(FromErrorProto(ToErrorProto(status)), status);
    EXPECT_EQ(ThroughRpc(status), status);
  }
}

TEST(Fault, RpcDetailsUseGooglesTypes) {
  v1::RpcStatus rpc;
  ASSERT_TRUE(rpc.ParseFromString(ToRpcDetails(TwoFaults())));
  ASSERT_EQ(rpc.details_size(), 2);
  EXPECT_EQ(rpc.details(0).type_url(), "type.googleapis.com/google.rpc.ErrorInfo");
  EXPECT_EQ(rpc.details(1).type_url(), "type.googleapis.com/google.rpc.BadRequest");
  v1::RpcErrorInfo info;
  ASSERT_TRUE(info.ParseFromString(rpc.details(0).value()));
  EXPECT_EQ(info.reason(), "SHAPE_MISMATCH");
  EXPECT_EQ(info.domain(), "kernelwire");
}

TEST(Fault, ForeignDetailsAreIgnored) {
  EXPECT_EQ(FromRpcDetails(14, "proxy", "\xFF\xFF"), absl::UnavailableError("proxy"));
}

TEST(Fault, AFailedRpcFitsInStockMetadata) {
  const absl::Status status =
      ToStatus(std::vector<Fault>(100, {Reason::kInvalidValue, "dims", std::string(5000, 'x')}));
  EXPECT_LT(ToRpcMessage(status).size() + ToRpcDetails(status).size() * 4 / 3, 7500U);
  EXPECT_THAT(FaultSummary(ThroughRpc(status)), HasSubstr("INVALID_VALUE dims"));
}

TEST(Fault, QuotedTextIsEscapedAndCutBetweenCharacters) {
  EXPECT_EQ(Quoted("a\n\"é"), R"("a\n\"é")");
  std::string long_name = "x";
  for (int i = 0; i < 1000; ++i) long_name += "é";
  EXPECT_LT(Quoted(long_name).size(), 140U);
  EXPECT_THAT(Quoted(long_name), EndsWith("é...\""));
}

}  // namespace
}  // namespace kernelwire
