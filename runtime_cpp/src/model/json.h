// A parsed manifest. Every accessor checks the type and the bounds of what it reads.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct json_t;

namespace trtcompile::model {

/// The manifest does not follow the format. Whoever knows the file's name makes it a FileError.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* problem) {
  if (!holds) throw Malformed(problem);
}

class Json {
 public:
  static Json parse(std::string_view text);

  bool is_null() const;
  bool is_array() const;
  bool is_object() const;
  bool is_boolean() const;
  bool is_integer() const;
  bool is_real() const;
  bool is_text() const;

  Json operator[](const char* key) const;
  /// Nothing if the key is absent or null.
  std::optional<Json> find(const char* key) const;
  size_t num_keys() const;

  std::vector<Json> items() const;
  std::vector<Json> items(size_t count) const;
  /// None if the key is absent or null.
  std::vector<Json> items_of(const char* key) const;

  bool boolean() const;
  int64_t integer() const;
  /// An integer in 0..count - 1.
  size_t index(size_t count) const;
  double real() const;
  std::string text() const;

 private:
  Json(std::shared_ptr<json_t> node, const char* key) : node_(std::move(node)), key_(key) {}
  void expect(bool holds, const std::string& what) const;

  std::shared_ptr<json_t> node_;  // shares the ownership of the root
  const char* key_;               // the nearest, for messages
};

}  // namespace trtcompile::model
