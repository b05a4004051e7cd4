// Shapes, selection, and what it says of bad inputs and bad tables.
#include "check.h"
#include "trtcompile/errors.h"
#include "trtcompile/profiles.h"

using namespace trtcompile;

namespace {

// Profile 2 overlaps both of the others.
const ProfileTable kTable(
    3, {{"ids", DType::kInt64, {{{1, 1}, {1, 1}}, {{1, 2}, {1, 512}}, {{1, 0}, {1, 600}}}},
        {"past", DType::kInteger, {{{1}, {99}}, {{0}, {0}}, {{0}, {9}}}}});

int choose(const Shape& ids, int64_t past, int pinned = kAuto, DType dtype = DType::kInt64) {
  const Input inputs[] = {{nullptr, ids, dtype}, Input::integer(past)};
  return kTable.select(inputs, 2, pinned);
}

void shapes() {
  CHECK(to_string(Shape()) == "()" && to_string(Shape{3}) == "(3,)");
  CHECK(byte_size({2, 3}, DType::kBFloat16) == 12 && byte_size({}, DType::kInt64) == 8);
  CHECK(byte_size({2, 0}, DType::kFloat32) == 0 && byte_size({7}, DType::kInteger) == 0);
  CHECK(Shape{1, 2} == Shape{1, 2} && !(Shape{1, 2} == Shape{1, 2, 0}));
  CHECK_THROWS(ProfileError, "rank 9", Shape({1, 1, 1, 1, 1, 1, 1, 1, 1}));
  CHECK_THROWS(Error, "dtype 9", byte_size({1}, static_cast<DType>(9)));
  CHECK_THROWS(Error, "dtype -2", byte_size({1}, static_cast<DType>(-2)));
}

void first_fit() {
  CHECK(choose({1, 1}, 1) == 0 && choose({1, 1}, 99) == 0);
  CHECK(choose({1, 2}, 0) == 1 && choose({1, 512}, 0) == 1);
  CHECK(choose({1, 513}, 0) == 2 && choose({1, 0}, 0) == 2 && choose({1, 2}, 1) == 2);
  CHECK(choose({1, 1}, 1, 2) == 2);
  CHECK(ProfileTable(2, {}).select(nullptr, 0) == 0);
}

void bad_inputs() {
  CHECK_THROWS(ProfileError,
               "input 'ids' has shape (1, 700) and input 'past' is 0, which fits no profile.\n"
               "  0  'ids' axis 1 must be 1, 'past' must be in 1..99\n"
               "  1  'ids' axis 1 must be in 2..512\n"
               "  2  'ids' axis 1 must be in 0..600\n"
               "Widen",
               choose({1, 700}, 0));
  CHECK_THROWS(ProfileError, "outside the pinned profile 0", choose({1, 2}, 0, 0));
  CHECK_THROWS(ProfileError, "  2  fits\nPin a profile", choose({1, 2}, 0, 0));
  CHECK_THROWS(ProfileError, "There is no profile 3", choose({1, 1}, 1, 3));
  CHECK_THROWS(ProfileError, "There is no profile -2", choose({1, 1}, 1, -2));
  CHECK_THROWS(ProfileError, "axis 0 is 1 in every profile", choose({2, 1}, 1));
  CHECK_THROWS(ProfileError, "takes rank 2", choose({1}, 1));
  CHECK_THROWS(Error, "has dtype int32, but the model takes int64",
               choose({1, 1}, 1, kAuto, DType::kInt32));
  CHECK_THROWS(Error, "Expected 2 inputs, but got 0", kTable.select(nullptr, 0));
}

void bad_tables() {
  const auto table = [](int profiles, DType dtype, std::vector<ShapeRange> ranges) {
    ProfileTable(profiles, {{"x", dtype, ranges}});
  };
  CHECK_THROWS(ProfileError, "at least one profile", table(0, DType::kBool, {}));
  CHECK_THROWS(ProfileError, "1 ranges for 2 profiles", table(2, DType::kBool, {{{1}, {2}}}));
  CHECK_THROWS(ProfileError, "min <= max", table(1, DType::kBool, {{{3}, {2}}}));
  CHECK_THROWS(ProfileError, "of rank 1", table(1, DType::kBool, {{{1}, {2, 2}}}));
  CHECK_THROWS(ProfileError, "of rank 1", table(1, DType::kInteger, {{{1, 1}, {2, 2}}}));
}

}  // namespace

int main() {
  shapes();
  first_fit();
  bad_inputs();
  bad_tables();
}
