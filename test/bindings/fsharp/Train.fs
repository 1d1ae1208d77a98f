// Trains the library in the first argument, and saves it as the second.
[<EntryPoint>]
let main arguments =
    let x = Array.map float32 [| 5; 0; 0; 1; 0; 5; 0; 1; 0; 0; 5; 1 |]
    use trainer = new Onnxc.Trainer(arguments[0])
    trainer.Set("lr", 0.01f)
    for _ in 1..200 do
        trainer.Step(x, [| 2L; 0L; 1L |]) |> ignore
    trainer.SaveOnnx arguments[1]
    0
