// RUN: rock-opt %s --split-input-file --verify-diagnostics | FileCheck %s

func.func @on_the_line() -> i32 {
  return %y : i32 // expected-error {{undeclared SSA value}}
}

// -----

func.func @counting_down(%x: f32) -> i32 {
  // expected-error @+1 {{doesn't match function result type ('i32')}}
  return %x : f32
}

// -----

func.func @counting_up() -> i32 {
  return %y : i32
  // expected-error@-1 {{undeclared}}
}

// -----

// The parts that are valid are printed.
// CHECK: // -----
// CHECK: func.func @valid
// CHECK: // -----
func.func @valid() {
  return
}

// -----

func.func @below() -> i32 {
  // expected-error @below {{use of}}
  // expected-error-re @below {{{{[a-z]+}} SSA value name}}
  return %y : i32
}

// -----

func.func @above() -> i32 {
  return %y : i32
  // expected-error @above {{undeclared}}
}
