#include "server/plan/lowering/cuda/cublaslt/matmul.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/recipe.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

// The call of cuBLASLt, and the pass that finishes its accumulators if there is one.
struct BlasStep {
  absl::Status operator()(const StepContext& context) const {
    const LaunchContext& launch_context = context.launch_context();
    const MatmulArgs args = matmul.Bind(context);
    if (args.k() == 0) return LaunchStatus(LaunchPlainMatmul(args, launch_context.cuda_stream));

    absl::Status status = launch_context.blas->Multiply(
        Problem(context, args), launch_context.blas_workspace, launch_context.cuda_stream);
    if (absl::IsUnimplemented(status)) {
      LOG_EVERY_N_SEC(WARNING, 60)
          << "a slow kernel multiplies " << args.m() << " x " << args.k() << " x " << args.n()
          << " in " << args.a.values.type << ", since " << status.message();
      return LaunchStatus(LaunchPlainMatmul(args, launch_context.cuda_stream));
    }
    if (!status.ok() || !accumulators) return status;

    FinishArgs finish = {.accumulators = context[accumulators],
                         .a_scale = context[a_scale],
                         .b_scale = context[b_scale],
                         .output = args.output,
                         .accumulator_type = args.accumulator_type};
    finish.accumulators.dims = args.output.c.dims;  // Without the padding.
    return LaunchStatus(LaunchFinish(finish, SecondLaunchSiteIn(context)));
  }

  BlasProblem Problem(const StepContext& context, const MatmulArgs& args) const {
    const auto matrix = [&](const TensorRef& tensor, const MatrixLayout& in) {
      return BlasMatrix{.data = tensor.data,
                        .type = tensor.type,
                        .column_major = in.column_major,
                        .leading = context.Evaluate(in.leading),
                        .batch_stride = context.Evaluate(in.batch_stride)};
    };
    const TensorRef weights = context[b];
    BlasProblem problem = {.batch = context.Evaluate(layout.batch),
                           .m = context.Evaluate(layout.rows),
                           .n = weights.dim(-1),
                           .k = weights.dim(-2),
                           .a = matrix(context[a], layout.a),
                           .b = matrix(weights, layout.b),
                           .c = matrix(context[accumulators.value_or(matmul.c)], layout.c),
                           .tf32 = tf32};
    if (!accumulators) {
      problem.a.scale = context[a_scale].data;
      problem.b.scale = context[b_scale].data;
      problem.bias = args.output.bias.data;
      problem.addend = args.output.residual;
      problem.activation = args.output.epilogue.activation;
    }
    return problem;
  }

  MatmulOperands matmul;
  // What cuBLASLt reads and writes, and the scales that these inputs still lack.
  ValueId a;
  ValueId b;
  std::optional<ValueId> accumulators;
  std::optional<ValueId> a_scale;
  std::optional<ValueId> b_scale;
  ProductLayout layout;
  bool tf32 = false;
};

ValueId Allocate(const Value& value, VariantBuilder& builder) {
  return builder.Temporary(value.type, value.dims, value.strides);
}

// What is done to the accumulators, in order.
std::vector<std::string_view> FinishingStages(const BlasStep& step) {
  std::vector<std::string_view> stages;
  if (step.a_scale || step.b_scale) stages.emplace_back("scales");
  if (step.matmul.bias) stages.emplace_back("bias");
  const Activation activation = step.matmul.epilogue.activation;
  if (activation != Activation::kNone) stages.push_back(NameOf(activation));
  if (step.matmul.residual) stages.emplace_back("residual");
  if (step.matmul.c_scale) stages.emplace_back("c_scale");
  return stages;
}

void Explain(const BlasStep& step, VariantBuilder& builder) {
  if (step.tf32) builder.Note("the inputs are rounded to TF32, as the graph allows");
  const std::string stages = absl::StrJoin(FinishingStages(step), " + ");
  if (step.accumulators) {
    builder.Note(absl::StrCat("a second pass reads ", builder.value(*step.accumulators).type,
                              " accumulators", stages.empty() ? "" : ", applies ", stages,
                              " and writes c"));
  } else if (!stages.empty()) {
    builder.Note(absl::StrCat("cuBLASLt's epilogue applies ", stages));
  }
}

}  // namespace

ValueId Stage(const BlasRecipe::Input& input, std::string_view name, VariantBuilder& builder) {
  const ScaledValue& source = input.source;
  if (!input.staged) return source.values;

  const DataType type = input.staged->type;
  if (source.scale || source.zero_point) {
    builder.Note(absl::StrCat(name, " is dequantized to ", type, " in the workspace"));
  } else if (type != builder.value(source.values).type) {
    builder.Note(absl::StrCat(name, " is converted to ", type, " in the workspace"));
  } else if (BitsOf(type) == 8) {
    builder.Note(absl::StrCat(name, " is copied: cuBLASLt reads ", type,
                              " along k, in multiples of 16 and with one batch stride"));
  } else {
    builder.Note(absl::StrCat(
        name, " is copied: cuBLASLt needs contiguous rows or columns and one batch stride"));
  }
  const ValueId target = Allocate(*input.staged, builder);
  builder.Emit([source, target](const StepContext& context) {
    const StageArgs args = {.source = source.Bind(context), .target = context[target]};
    if (args.target.volume() == 0) return absl::OkStatus();
    return LaunchStatus(LaunchStage(args, LaunchSiteIn(context)));
  });
  return target;
}

absl::Status SupportsBlasLt(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(SupportsBlas(operation, builder));
  return ChooseBlasRecipe(MatmulOperands(operation, builder), builder).status();
}

bool BlasLtFuses(const Operation& operation, const VariantBuilder& builder) {
  // cuBLASLt adds before its activation.
  if (!FitsMatmulOutput(operation, builder) || operation.epilogue.activation != Activation::kNone) {
    return false;
  }
  const absl::StatusOr<BlasRecipe> recipe =
      ChooseBlasRecipe(MatmulOperands(operation, builder), builder);
  return recipe.ok() && !recipe->accumulators;
}

absl::Status LowerToBlas(const Operation& operation, VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  ABSL_ASSIGN_OR_RETURN(const BlasRecipe recipe, ChooseBlasRecipe(matmul, builder));
  BlasStep step = {.matmul = matmul,
                   .a = Stage(recipe.a, "a", builder),
                   .b = Stage(recipe.b, "b", builder),
                   .a_scale = recipe.a.late_scale,
                   .b_scale = recipe.b.late_scale,
                   .layout = recipe.layout};
  if (recipe.accumulators) step.accumulators = Allocate(*recipe.accumulators, builder);
  step.tf32 = builder.allow_tf32() && builder.value(step.a).type == DataType::kFloat32;
  Explain(step, builder);
  builder.Emit(std::move(step));
  return absl::OkStatus();
}

}  // namespace kernelwire::cuda
