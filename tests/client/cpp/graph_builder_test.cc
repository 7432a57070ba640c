#include "client/cpp/builder/graph_builder.h"

#include "client/cpp/builder/ops.h"
#include "gmock/gmock.h"
#include "graph/ir/graph.h"
#include "gtest/gtest.h"
#include "tests/client/cpp/faults.h"

namespace kernelwire::client {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::StartsWith;

OperationBuilder<Pointwise> Relu(const TensorDescriptor& input, const TensorDescriptor& output) {
  return OperationBuilder<Pointwise>()
      .Set(Pointwise::kMode, v1::POINTWISE_MODE_RELU)
      .Set(Pointwise::kInputs, {input})
      .Set(Pointwise::kOutput, output);
}

class GraphBuilderTest : public testing::Test {
 protected:
  GraphBuilder builder_ =
      GraphBuilder().SetIoDataType(DataType::kFloat16).SetComputeDataType(DataType::kFloat32);
  TensorDescriptor x_ = builder_.NewTensor("x").SetDims({4, 8});
  TensorDescriptor hidden_ = builder_.NewTensor("hidden").SetVirtual();
  TensorDescriptor y_ = builder_.NewTensor("y");
};

TEST_F(GraphBuilderTest, ListsSharedTensorsOnceAndLeavesDimsToInference) {
  const v1::Graph proto = builder_.Add(Relu(x_, hidden_)).Add(Relu(hidden_, y_)).Build().value();
  EXPECT_EQ(proto.tensors_size(), 3);
  const Graph graph = Graph::Create(proto).value();
  EXPECT_THAT(graph.descriptor(graph.outputs()[0]).dims(), ElementsAre(4, 8));
}

TEST_F(GraphBuilderTest, DefaultsTheIntermediateTypeToTheIoType) {
  builder_.Add(Relu(x_, hidden_)).Add(Relu(hidden_, y_));
  EXPECT_EQ(builder_.Build().value().intermediate_data_type(), v1::DATA_TYPE_FLOAT16);
  builder_.SetIntermediateDataType(DataType::kFloat32);
  EXPECT_EQ(builder_.Build().value().intermediate_data_type(), v1::DATA_TYPE_FLOAT32);
}

TEST_F(GraphBuilderTest, TakesFinalizedOperations) {
  x_.SetDataType(DataType::kFloat64);
  y_.SetDataType(DataType::kFloat64).SetDims({4, 8});
  builder_.Add(Relu(x_, y_).SetComputeDataType(DataType::kFloat64).Finalize().value());
  EXPECT_EQ(builder_.Build().value().nodes(0).compute_data_type(), v1::DATA_TYPE_FLOAT64);
}

TEST_F(GraphBuilderTest, NeedsTheNodesComputeTypeOrElseTheGraphs) {
  builder_.SetComputeDataType(DataType::kUnset).Add(Relu(x_, y_));
  EXPECT_THAT(ReasonsAndFields(builder_.Build().status()),
              ElementsAre("ATTRIBUTE_NOT_SET nodes[0].compute_data_type"));
}

TEST_F(GraphBuilderTest, RefusesTwoDescriptorsUnderOneUid) {
  builder_.Add(Relu(x_, hidden_));
  builder_.Add(Relu(hidden_.SetName("other"), y_));
  EXPECT_THAT(ReasonsAndFields(builder_.Build().status()), Contains(StartsWith("INVALID_GRAPH")));
}

TEST_F(GraphBuilderTest, NewTensorsAvoidUidsInUse) {
  builder_.AddTensor(TensorDescriptor().SetUid(y_.uid() + 1));
  EXPECT_EQ(builder_.NewTensor("next").uid(), y_.uid() + 2);
}

}  // namespace
}  // namespace kernelwire::client
