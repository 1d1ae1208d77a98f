(* Trains the library in the first argument, saves it as the second, and prints the microseconds of
   a step. The third is the same model with --loss external, and the fourth takes sequences. *)
open Bigarray
open Onnxc

let fails call = match call () with _ -> false | exception Error _ -> true

let print_step_time trainer =
  let row = [| Floats (Array1.of_array float32 c_layout [| 5.; 0.; 0.; 1. |]);
               Ints (Array1.of_array int64 c_layout [| 2L |]) |] in
  let round _ =
    let start = Sys.time () in
    for _ = 1 to 1000 do ignore (step trainer row) done;
    Sys.time () -. start in
  print_float (1e3 *. List.fold_left min infinity (List.init 300 round))

(* The gradient of half the squared outputs is the outputs, which drives them to zero. *)
let shrink_outputs trainer x =
  let y = Array1.create float32 c_layout 9 and by_input = Array1.init float32 c_layout 12 (fun _ -> 0.) in
  set trainer "lr" 0.01;
  forward trainer [| x; Floats y |];
  backward trainer [| y; by_input |];
  zero_gradients trainer;
  assert (by_input.{11} <> 0. && (read trainer Gradient "c").{0} = 0.);
  for _ = 1 to 300 do
    forward trainer [| x; Floats y |];
    backward trainer [| y |];
    update trainer
  done;
  assert (Float.abs y.{0} < 0.01 && fails (fun () -> backward trainer [| y |]))

let check_short_sequence trainer =
  let compute_loss rows =
    (evaluate trainer (Array.map (fun row -> Ints (Array1.of_array int64 c_layout row)) rows)).loss in
  let padded_loss = compute_loss [| [| 3L; 0L |]; [| 1L; 0L |]; [| 2L; -100L |] |] in
  set_length trainer 1;
  assert (compute_loss [| [| 3L |]; [| 1L |]; [| 2L |] |] = padded_loss);
  assert (fails (fun () -> set_length trainer 3))

let () =
  let x = Floats (Array1.of_array float32 c_layout [| 5.; 0.; 0.; 1.; 0.; 5.; 0.; 1.; 0.; 0.; 5.; 1. |]) in
  let labels = Ints (Array1.of_array int64 c_layout [| 2L; 0L; 1L |]) in
  let scores = Array1.create float32 c_layout 9 in
  let trainer = create Sys.argv.(1) and copy = create Sys.argv.(1) and saved = Sys.argv.(2) in
  set trainer "lr" 0.01;
  for _ = 1 to 200 do ignore (step trainer [| x; labels |]) done;
  assert ((evaluate trainer [| x; labels |]).accuracy = 1.);
  predict trainer [| x; Floats scores |];
  assert (scores.{2} > scores.{0} && scores.{3} > scores.{5});
  assert (tensors trainer Input = [| { name = "x"; shape = [| 8; 4 |] } |]);
  assert (gradients trainer [| x; labels |] > 0. && (read trainer Gradient "c").{0} <> 0.);

  assert (fails (fun () -> step trainer [| x; Ints (Array1.create int64 c_layout 2) |]));
  assert (fails (fun () -> step trainer [| x; Floats (Array1.sub scores 0 6) |]));
  assert (fails (fun () -> create "absent.so"));
  save_checkpoint trainer saved;
  load_checkpoint copy saved;
  blend trainer ~source:copy 1.;
  assert (read trainer Parameter "w" = read copy Parameter "w");
  print_step_time trainer;
  shrink_outputs (create Sys.argv.(3)) x;
  check_short_sequence (create Sys.argv.(4));
  Gc.full_major ();
  save_onnx copy saved
