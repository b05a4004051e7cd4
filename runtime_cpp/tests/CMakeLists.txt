set(TRTCOMPILE_TENSORRT "" CACHE FILEPATH "libtensorrt_rtx.so.1, for the tests that call it")

foreach(name bindings engine lru_cache profiles tensorrt)
  add_executable(test_${name} test_${name}.cpp)
  target_include_directories(test_${name} PRIVATE ../src)
  target_link_libraries(test_${name} PRIVATE trtcompile::runtime)
  add_test(NAME ${name} COMMAND test_${name} ${TRTCOMPILE_TENSORRT})
endforeach()

# Its definitions keep the linker from taking those of the library.
target_sources(test_engine PRIVATE host_device.cpp)

# CUDA maps memory where ASan keeps a guard region.
set_tests_properties(tensorrt PROPERTIES ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)
