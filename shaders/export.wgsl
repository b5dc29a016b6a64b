for (var i = 0u; i < $RESULTS; i += $RESULT_WIDTH) {
#if FOLDS
    var sum = $ELEMENT_TYPE($IDENTITY);
    for (var k = 0u; k < $DEPTH; k += $STEP) {
        $TERM
    }
    let folded = $FOLDED;
#end
    $FINISH
}
