// The only file that knows Jansson.
#include "json.h"

#include <jansson.h>

namespace trtcompile::model {

Json Json::parse(std::string_view text) {
  json_error_t error;
  json_t* root = json_loadb(text.data(), text.size(), JSON_ALLOW_NUL, &error);
  if (!root) throw Malformed(std::string("its manifest is no JSON: ") + error.text);
  return Json(std::shared_ptr<json_t>(root, json_decref), "manifest");
}

void Json::expect(bool holds, const std::string& what) const {
  if (!holds) throw Malformed("'" + std::string(key_) + "' needs " + what);
}

bool Json::is_null() const { return json_is_null(node_.get()); }
bool Json::is_array() const { return json_is_array(node_.get()); }
bool Json::is_object() const { return json_is_object(node_.get()); }
bool Json::is_boolean() const { return json_is_boolean(node_.get()); }
bool Json::is_integer() const { return json_is_integer(node_.get()); }
bool Json::is_real() const { return json_is_real(node_.get()); }
bool Json::is_text() const { return json_is_string(node_.get()); }

Json Json::operator[](const char* key) const {
  expect(is_object(), "an object");
  json_t* found = json_object_get(node_.get(), key);
  if (!found) throw Malformed("it lacks '" + std::string(key) + "'");
  return Json({node_, found}, key);
}

std::optional<Json> Json::find(const char* key) const {
  expect(is_object(), "an object");
  json_t* found = json_object_get(node_.get(), key);
  if (!found || json_is_null(found)) return std::nullopt;
  return Json({node_, found}, key);
}

size_t Json::num_keys() const { return json_object_size(node_.get()); }

std::vector<Json> Json::items() const {
  expect(is_array(), "a list");
  std::vector<Json> found;
  for (size_t i = 0; i < json_array_size(node_.get()); ++i) {
    found.push_back(Json({node_, json_array_get(node_.get(), i)}, key_));
  }
  return found;
}

std::vector<Json> Json::items(size_t count) const {
  expect(json_array_size(node_.get()) == count, "a list of " + std::to_string(count));
  return items();
}

std::vector<Json> Json::items_of(const char* key) const {
  const std::optional<Json> found = find(key);
  return found ? found->items() : std::vector<Json>();
}

bool Json::boolean() const {
  expect(is_boolean(), "a boolean");
  return json_is_true(node_.get());
}

int64_t Json::integer() const {
  expect(is_integer(), "an integer");
  return json_integer_value(node_.get());
}

size_t Json::index(size_t count) const {
  const int64_t value = integer();
  if (value < 0 || static_cast<uint64_t>(value) >= count) {
    expect(false, "an index among " + std::to_string(count) + ", not " + std::to_string(value));
  }
  return value;
}

double Json::real() const {
  expect(is_real() || is_integer(), "a number");
  return json_number_value(node_.get());
}

std::string Json::text() const {
  expect(is_text(), "a string");
  return {json_string_value(node_.get()), json_string_length(node_.get())};
}

}  // namespace trtcompile::model
