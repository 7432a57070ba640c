#include "graph/ir/dim.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

using Term = Dim::Term;

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

// Multiplying both sides by a name keeps this order, which long division relies on.
bool Precedes(const Term& a, const Term& b) {
  return a.symbols.size() != b.symbols.size() ? a.symbols.size() < b.symbols.size()
                                              : a.symbols < b.symbols;
}

// Here and below, a Term without symbols stands for the constant.
Term LeadingTerm(const Dim& dim) {
  return dim.terms().empty() ? Term{{}, dim.constant_term()} : dim.terms().back();
}

std::optional<int64_t> ExactQuotient(int64_t dividend, int64_t divisor) {
  if (divisor == 0 || (divisor == -1 && dividend < -kLargest) || dividend % divisor != 0) {
    return std::nullopt;
  }
  return dividend / divisor;
}

}  // namespace

Dim Dim::Symbol(SymbolId symbol) {
  Dim dim;
  dim.terms_.push_back({{symbol}, 1});
  return dim;
}

Dim Dim::Invalid() {
  Dim dim;
  dim.valid_ = false;
  return dim;
}

void Dim::Add(const Term& term) {
  if (!valid_ || term.coefficient == 0) return;
  bool overflows = term.symbols.size() > kMaxDegree;
  if (term.symbols.empty()) {
    overflows = __builtin_add_overflow(constant_, term.coefficient, &constant_);
  } else if (auto* place = std::ranges::lower_bound(terms_, term, Precedes);
             place == terms_.end() || place->symbols != term.symbols) {
    terms_.insert(place, term);
  } else {
    overflows = __builtin_add_overflow(place->coefficient, term.coefficient, &place->coefficient);
    if (place->coefficient == 0) terms_.erase(place);
  }
  if (overflows || terms_.size() > kMaxTerms) *this = Invalid();
}

Dim operator+(const Dim& a, const Dim& b) {
  if (!b.valid_) return b;
  Dim sum = a;
  sum.Add({{}, b.constant_});
  for (const Term& term : b.terms_) sum.Add(term);
  return sum;
}

Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }

Dim operator*(const Dim& a, const Dim& b) {
  if (!a.valid_ || !b.valid_) return Dim::Invalid();
  Dim product;
  const auto add_product = [&product](const Term& x, const Term& y) {
    Term term;
    if (__builtin_mul_overflow(x.coefficient, y.coefficient, &term.coefficient)) {
      product = Dim::Invalid();
    }
    std::ranges::merge(x.symbols, y.symbols, std::back_inserter(term.symbols));
    product.Add(term);
  };
  const auto add_multiple_of_b = [&](const Term& x) {
    add_product(x, {{}, b.constant_});
    for (const Term& y : b.terms_) add_product(x, y);
  };
  add_multiple_of_b({{}, a.constant_});
  for (const Term& x : a.terms_) add_multiple_of_b(x);
  return product;
}

std::optional<int64_t> Dim::constant() const {
  return valid_ && terms_.empty() ? std::optional(constant_) : std::nullopt;
}

std::optional<SymbolId> Dim::symbol() const {
  if (constant_ != 0 || terms_.size() != 1) return std::nullopt;
  const Term& term = terms_.front();
  if (term.coefficient != 1 || term.symbols.size() != 1) return std::nullopt;
  return term.symbols.front();
}

bool Dim::IsMultipleOf(int64_t factor) const {
  return valid_ && ExactQuotient(constant_, factor) &&
         std::ranges::all_of(terms_, [factor](const Term& term) {
           return ExactQuotient(term.coefficient, factor).has_value();
         });
}

std::optional<Dim> Dim::DividedBy(const Dim& divisor) const {
  const Term lead = LeadingTerm(divisor);
  if (lead.coefficient == 0) return std::nullopt;
  Dim quotient;
  // Each round adds a term to the quotient, so kMaxTerms bounds their number.
  for (Dim rest = *this; rest != 0;) {
    const Term top = LeadingTerm(rest);
    const std::optional<int64_t> coefficient = ExactQuotient(top.coefficient, lead.coefficient);
    if (!rest.valid_ || !coefficient || !std::ranges::includes(top.symbols, lead.symbols)) {
      return std::nullopt;
    }
    Term term = {{}, *coefficient};
    std::ranges::set_difference(top.symbols, lead.symbols, std::back_inserter(term.symbols));
    quotient.Add(term);
    rest = *this - quotient * divisor;
  }
  return quotient;
}

std::optional<Dim> Dim::CeilDividedBy(int64_t divisor) const {
  const std::optional<Dim> named_part = (*this - constant_).DividedBy(divisor);
  if (!named_part) return std::nullopt;
  return *named_part + (constant_ / divisor + (constant_ % divisor > 0 ? 1 : 0));
}

int64_t Dim::Evaluate(Sizes sizes) const {
  // Unsigned, so that the sum is right whenever it fits, even if a part of it does not.
  auto sum = static_cast<uint64_t>(constant_);
  for (const Term& term : terms_) {
    auto product = static_cast<uint64_t>(term.coefficient);
    for (const SymbolId symbol : term.symbols) product *= static_cast<uint64_t>(sizes[symbol]);
    sum += product;
  }
  return static_cast<int64_t>(sum);
}

int64_t Dim::UpperBound(Sizes largest) const {
  if (!valid_) return kLargest;
  int64_t sum = constant_;
  for (const Term& term : terms_) {
    int64_t product = std::max<int64_t>(term.coefficient, 0);
    for (const SymbolId symbol : term.symbols) {
      if (__builtin_mul_overflow(product, largest[symbol], &product)) return kLargest;
    }
    if (__builtin_add_overflow(sum, product, &sum)) return kLargest;
  }
  return sum;
}

std::optional<int64_t> Dim::SolveFor(SymbolId symbol, int64_t value, Sizes sizes) const {
  // Constant Dims, for their overflow checks.
  Dim slope = 0;
  Dim rise = Dim(value) - constant_;
  for (const Term& term : terms_) {
    Dim product = term.coefficient;
    for (const SymbolId other : term.symbols) {
      if (other != symbol) product = product * sizes[other];
    }
    const auto degree = std::ranges::count(term.symbols, symbol);
    if (degree > 1) return std::nullopt;
    if (degree == 1) slope = slope + product;
    if (degree == 0) rise = rise - product;
  }
  if (!slope.valid_ || !rise.valid_) return std::nullopt;
  return ExactQuotient(rise.constant_, slope.constant_);
}

std::string Dim::ToString(std::span<const std::string> names) const {
  if (!valid_) return "overflow";
  std::string text;
  for (const Term& term : terms_) {
    if (term.coefficient > 0 && !text.empty()) text += '+';
    if (term.coefficient == -1) {
      text += '-';
    } else if (term.coefficient != 1) {
      absl::StrAppend(&text, term.coefficient, "*");
    }
    for (const SymbolId symbol : term.symbols) absl::StrAppend(&text, names[symbol], "*");
    text.pop_back();
  }
  if (constant_ > 0 && !text.empty()) text += '+';
  if (constant_ != 0 || text.empty()) absl::StrAppend(&text, constant_);
  return text;
}

Dim Volume(std::span<const Dim> dims) {
  Dim volume = 1;
  for (const Dim& dim : dims) volume = volume * dim;
  return volume;
}

Dims ContiguousStrides(std::span<const Dim> dims) {
  Dims strides(dims.size(), 1);
  for (size_t axis = dims.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * dims[axis - 1];
  }
  return strides;
}

std::string ToString(std::span<const Dim> dims, std::span<const std::string> names) {
  std::string text = "[";
  for (const Dim& dim : dims)
    absl::StrAppend(&text, text.size() > 1 ? ", " : "", dim.ToString(names));
  return text + "]";
}

}  // namespace kernelwire
