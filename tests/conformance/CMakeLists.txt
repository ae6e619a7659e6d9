file(GLOB sources CONFIGURE_DEPENDS *.cc)
gradpool_program(conformance SOURCES ${sources}
  DEPS gradpool::autodiff gradpool::client gradpool::server nlohmann_json::nlohmann_json)

foreach(cases accumulators optimizers autodiff autodiff_repeated_argument transformer)
  add_test(NAME conformance.${cases}
    COMMAND conformance ${CMAKE_CURRENT_SOURCE_DIR}/data/${cases}.json)
endforeach()
