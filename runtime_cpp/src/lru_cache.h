// A bounded map that forgets the entry used longest ago.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace trtcompile {

template <class Key, class Value>
class LruCache {
 public:
  /// The capacity is at least 1.
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  /// The key's value, which counts as a use, or null. It allocates nothing.
  Value* find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &entries_.front().second;
  }

  /// The key's value, default-constructed if the key is new.
  Value& operator[](const Key& key) {
    if (Value* found = find(key)) return *found;
    entries_.emplace_front(key, Value());
    index_.emplace(key, entries_.begin());
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;  // the latest first

  size_t capacity_;
  Entries entries_;
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace trtcompile
